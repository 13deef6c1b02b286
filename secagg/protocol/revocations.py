"""The newest revocation list that a party has seen of each organisation. It never goes back."""

from collections.abc import Mapping

from secagg.identity.revocation import RevocationList
from secagg.protocol.party import Party
from secagg.protocol.store import Store
from secagg.protocol.wire import CheckedRecord

_KEY = "revocations"


class _Learnt(CheckedRecord):
    lists: dict[str, bytes] = {}  # by root, since an organisation with a new root counts anew


class Revocations:
    """The lists in a party's own folder, and those that it has learnt from its peers."""

    def __init__(self, party: Party, store: Store) -> None:
        self._party = party
        self._store = store
        self._learnt = (_Learnt.find(store, _KEY) or _Learnt()).lists

    def newest(self, organisation: str) -> RevocationList:
        own = self._party.revocations[organisation]
        return max(own, self._from_peers(organisation) or own, key=lambda each: each.version)

    def about(self, name: str) -> RevocationList:
        return self.newest(self._party.plan.subject(name).organisation)

    def learn(self, lists: Mapping[str, bytes]) -> None:
        newer = {}
        for organisation in lists.keys() & self._party.roots.keys():
            signed, root = lists[organisation], self._party.roots[organisation]
            offered = self._party.revocations[organisation]
            if signed not in (offered.signed, self._learnt.get(self._root(organisation))):
                offered = RevocationList.verify(signed, root, organisation)
            if offered.signed == signed and offered.version > self._learnt_version(organisation):
                newer[self._root(organisation)] = signed
        if newer:
            self._learnt = self._learnt | newer
            _Learnt(lists=self._learnt).save(self._store, _KEY)

    def news(self) -> bytes:
        """One list from the party's own folder that revokes more than its peers have shown it."""
        for organisation, own in self._party.revocations.items():
            learnt = self._from_peers(organisation)
            if own.keys - (learnt.keys if learnt else set()) and own.version > self._learnt_version(
                organisation
            ):
                return own.signed
        return b""

    def vouched_until(self, name: str, key: bytes, token_expires: int) -> int:
        """Raises if the key is revoked, or if the list that would say so has expired."""
        newest = self.about(name)
        newest.require_not_revoked(key)
        newest.require_current(self._party.clock())
        return min(token_expires, newest.expires)

    def _from_peers(self, organisation: str) -> RevocationList | None:
        signed = self._learnt.get(self._root(organisation))
        return RevocationList.trusted(signed) if signed else None

    def _learnt_version(self, organisation: str) -> int:
        learnt = self._from_peers(organisation)
        return learnt.version if learnt else -1

    def _root(self, organisation: str) -> str:
        return self._party.roots[organisation].fingerprint
