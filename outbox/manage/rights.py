"""Who calls `Admin`, through which interface, and what that caller may do."""

import getpass
from dataclasses import dataclass
from typing import Literal, Self, get_args

from outbox.manage.views import TokenInfo
from outbox.model.names import EVERY_TENANT

# The API calls a token's permissions its `scopes`.
Permission = Literal["read", "manage", "publish"]
Interface = Literal["python", "cli", "api", "dashboard", "portal"]

PERMISSIONS: tuple[Permission, ...] = get_args(Permission)


@dataclass(frozen=True, slots=True)
class Rights:
    """The defaults are the administrator's. `actor` and `interface` go into the audit log."""

    actor: str
    interface: Interface
    restricted: bool = False
    token: TokenInfo | None = None
    arrived_at: float | None = None  # The request arrived at this `time.monotonic()`.

    @classmethod
    def of_administrator(cls, interface: Interface) -> Self:
        is_local = interface in ("python", "cli")
        return cls(f"user:{_login_name()}" if is_local else "administrator", interface)

    @classmethod
    def of_token(cls, token: TokenInfo, interface: Interface) -> Self:
        return cls(f"token:{token.id}", interface, restricted=True, token=token)

    @property
    def portal(self) -> bool:
        return self.token is not None and self.token.portal

    @property
    def may_choose_tenant(self) -> bool:
        return not self.restricted or (self.token is not None and self.token.tenant == EVERY_TENANT)

    @property
    def over_http(self) -> bool:
        return self.interface not in ("python", "cli")

    def may(self, permission: Permission) -> bool:
        """`manage` includes `read`, since every change answers with what it changed."""
        held = self.token.scopes if self.token else PERMISSIONS
        return permission in held or (permission == "read" and "manage" in held)


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under a user id that has no name.
        return "unknown"
