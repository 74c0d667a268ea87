"""The resource types and capabilities that the discovery endpoints announce."""

from typing import Annotated

import scim2_models as scim
from pydantic import Field

MAX_PAGE_SIZE = 200


# A directory may contain any text as an address or a URL, and a rejected update could include the
# user's deactivation. Those attributes are therefore plain strings.
class Email(scim.Email):
    value: str | None = None


class Photo(scim.Photo):
    value: Annotated[str | None, scim.CaseExact.true] = None  # type: ignore[assignment]


class Manager(scim.Manager):
    # Providers send only `value`.
    value: Annotated[str | None, scim.CaseExact.true] = None
    ref: scim.Reference["User"] | None = Field(  # type: ignore[assignment, type-arg]  # noqa: UP037
        None, serialization_alias="$ref", validation_alias="$ref"
    )


class EnterpriseUser(scim.EnterpriseUser):
    """Enterprise User"""

    manager: Manager | None = None


class User(scim.User[scim.AnyExtension]):
    """User Account"""

    emails: list[Email] | None = None  # type: ignore[assignment]
    photos: list[Photo] | None = None  # type: ignore[assignment]
    profile_url: str | None = None  # type: ignore[assignment]


PROVIDER = scim.ScimProvider(
    [User, EnterpriseUser, scim.Group],
    [scim.ResourceType.from_resource(model) for model in (User[EnterpriseUser], scim.Group)],
    scim.ServiceProviderConfig(
        patch=scim.Patch(supported=True),
        bulk=scim.Bulk(supported=False, max_operations=0, max_payload_size=0),
        filter=scim.Filter(supported=True, max_results=MAX_PAGE_SIZE),
        change_password=scim.ChangePassword(supported=False),
        sort=scim.Sort(supported=False),
        etag=scim.ETag(supported=False),
        authentication_schemes=[
            scim.AuthenticationScheme(
                type=scim.AuthenticationScheme.Type.oauthbearertoken,
                name="OAuth Bearer Token",
                description="An access token with the scim scope, or CLIENT_ID.CLIENT_SECRET.",
            ),
            scim.AuthenticationScheme(
                type=scim.AuthenticationScheme.Type.httpbasic,
                name="HTTP Basic",
                description="The client ID and the client secret.",
            ),
        ],
    ),
    scim.ScimPolicy(
        unknown=scim.ScimPolicy.Unknown.ignore,
        remove_value_as_filter=scim.ScimPolicy.RemoveValue.apply,
        unmatched_path_filter=scim.ScimPolicy.UnmatchedPathFilter.create,
    ),
)
