"""A helper that lets tests omit a parameter, claim or setting by passing None."""


def drop_none_values(values):
    return {name: value for name, value in values.items() if value is not None}
