"""Who may call: holders of the token, and no other site's page."""

import hmac
import ipaddress
import re
from typing import Mapping, Optional, Sequence

from allennlp_t5heads.serving.limits import Refusal


class Access:
    def __init__(self, token: Optional[str], hosts: Sequence[str]) -> None:
        self._token = token
        self._hosts = {"localhost", *map(str.lower, hosts)}

    def check(self, headers: Mapping[str, str]) -> None:
        host = headers.get("host", "").lower()
        # A browser names the page in each POST, and in each call whose answer it could read.
        if "origin" in headers and headers["origin"].lower().partition("://")[2] != host:
            raise Refusal(403, "A page of another site may not call this server.")
        if self._token:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(token.strip().encode("latin-1"), self._token.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise Refusal(401, 'Send the server\'s token, as "Authorization: Bearer TOKEN".')
        # A site can point its own name at this address, and then its page has our origin.
        elif not self._is_ours(re.sub(r":\d*$", "", host).strip("[]")):
            raise Refusal(
                403,
                "Without a token, the server answers only to its address, localhost, and names "
                "given with --allow-host.",
            )

    def _is_ours(self, name: str) -> bool:
        try:
            return name in self._hosts or bool(ipaddress.ip_address(name))
        except ValueError:
            return False
