"""TPM2_MakeCredential, without a TPM: a secret that only the holder of two keys can open."""

import secrets

from cryptography.hazmat.decrepit.ciphers.modes import CFB
from cryptography.hazmat.primitives import hashes, hmac
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.concatkdf import ConcatKDFHash
from cryptography.hazmat.primitives.kdf.kbkdf import KBKDFHMAC, CounterLocation, Mode

from secagg.errors import VerificationError
from secagg.identity.endorsement import Endorsement
from secagg.identity.tpm_structures import Challenge, sized

_LABEL = b"IDENTITY\0"


def make_credential(endorsement: Endorsement, name: bytes, credential: bytes) -> Challenge:
    """The endorsed TPM opens the result only while it also holds the key called `name`."""
    key, digest = endorsement.key, endorsement.kind.hash
    if isinstance(key, rsa.RSAPublicKey):
        seed, encrypted_seed = _transported_seed(key, digest)
    else:
        seed, encrypted_seed = _agreed_seed(key, digest)
    aes_key = _kdfa(digest, seed, b"STORAGE", name, endorsement.kind.aes_bytes)
    # The specification fixes the zero IV. Each seed, and so each key, is used once.
    cipher = Cipher(algorithms.AES(aes_key), CFB(bytes(16))).encryptor()
    encrypted = cipher.update(sized(credential)) + cipher.finalize()
    mac = hmac.HMAC(_kdfa(digest, seed, b"INTEGRITY", b"", digest.digest_size), digest)
    mac.update(encrypted + name)
    return Challenge(sized(mac.finalize()) + encrypted, encrypted_seed)


def _transported_seed(key: rsa.RSAPublicKey, digest: hashes.HashAlgorithm) -> tuple[bytes, bytes]:
    seed = secrets.token_bytes(digest.digest_size)
    try:
        return seed, key.encrypt(seed, padding.OAEP(padding.MGF1(digest), digest, _LABEL))
    except ValueError:  # an even modulus loads, and fails only here
        raise VerificationError("its endorsement key is not a valid RSA key") from None


def _agreed_seed(
    key: ec.EllipticCurvePublicKey, digest: hashes.HashAlgorithm
) -> tuple[bytes, bytes]:
    """One-pass Diffie-Hellman. The TPM's KDFe is the one-step KDF of NIST SP 800-56A."""
    ephemeral = ec.generate_private_key(key.curve)
    ours, theirs = _coordinates(ephemeral.public_key()), _coordinates(key)
    kdfe = ConcatKDFHash(digest, digest.digest_size, _LABEL + ours[0] + theirs[0])
    return kdfe.derive(ephemeral.exchange(ec.ECDH(), key)), sized(*ours)


def _coordinates(key: ec.EllipticCurvePublicKey) -> tuple[bytes, bytes]:
    point, width = key.public_numbers(), (key.key_size + 7) // 8
    return point.x.to_bytes(width), point.y.to_bytes(width)


def _kdfa(
    digest: hashes.HashAlgorithm, seed: bytes, label: bytes, context: bytes, length: int
) -> bytes:
    return KBKDFHMAC(
        digest,
        Mode.CounterMode,
        length,
        rlen=4,
        llen=4,
        location=CounterLocation.BeforeFixed,
        label=label,
        context=context,
        fixed=None,
    ).derive(seed)
