"""CKKS with no key holder: a site's key is made from the seeds that would make its masks.

So the seeds that open a masked sum give the sum of the accepted sites' keys, and nothing more.
Only how a vector is hidden and opened differs from masks, and that no blame follows a failed check.
"""

from collections.abc import Iterable, Iterator

from secagg.crypto import multi_key
from secagg.crypto.hashing import Bytes
from secagg.crypto.masks import Mask, Words
from secagg.protocol import derivations
from secagg.protocol.schemes.masks.cover import Cover
from secagg.protocol.schemes.masks.scheme import Masks
from secagg.protocol.terms import Terms
from secagg.tensors.layout import Array


class UnderOwnKeys(Cover):
    """Each site encrypts under a key of its own, which is new for every upload."""

    value_bytes = multi_key.VALUE_BYTES
    adds_masks = False  # and SEAL's noise cannot be made again

    def hide(self, terms: Terms, masks: Iterable[Mask], chunks: Iterable[Words]) -> Iterator[Bytes]:
        public = derivations.ring_seed(terms.upload_context)
        return multi_key.encrypt(multi_key.key_of(masks), public, chunks)

    def add_up(self, terms: Terms, uploads: Iterable[Bytes]) -> Array:
        return multi_key.add_up(uploads, terms.size)

    def open(self, terms: Terms, masks: Iterable[Mask], total: Array) -> Words:
        public = derivations.ring_seed(terms.upload_context)
        return multi_key.open_sum(multi_key.key_of(masks), public, total)


class MultiKeyCkks(Masks):
    """Homomorphic encryption in which no party holds a key to another's update."""

    cover = UnderOwnKeys()
    method, participle = "multi-key CKKS encryption", "encrypted"
    promise = "Each site encrypts its update under a key of its own, and only their sum is opened."
