"""JSON values of a given nesting depth."""


def build_nested_list(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value
