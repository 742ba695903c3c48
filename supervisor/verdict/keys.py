"""The signing key of a state folder, and other people's public keys."""

import re
from hashlib import sha256
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from .. import maxima, text
from ..durable import read_file, write_file
from ..errors import UsageError
from ..home import Home


def own_key(home: Home) -> Ed25519PrivateKey:
    """Made on first use, and never replaced: every earlier verdict depends on it."""
    try:
        if not home.key.exists():
            home.create()
            fresh = Ed25519PrivateKey.generate()
            pem = fresh.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())
            write_file(home.key, pem, replace=False)
        key = serialization.load_pem_private_key(read_file(home.key, maxima.KEY_BYTES), password=None)
    except OSError as error:
        raise home.unusable(error) from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise UsageError(
            f"{home.key} is not an Ed25519 private key. Restore it from a backup, or move it aside to have "
            "a new one made; earlier runs then verify only with the old public key."
        )
    return key


def read_public_key(source: Path | bytes) -> Ed25519PublicKey:
    shown = "the key" if isinstance(source, bytes) else str(source)
    try:
        saved = source if isinstance(source, bytes) else read_file(source, maxima.KEY_BYTES, pipe=True)
        # Pasted from a mail or a chat, it may be indented or wrapped anew.
        body = re.search(r"BEGIN PUBLIC KEY-*([^-]*)-*END PUBLIC KEY", text.decode(saved))
        pem = f"-----BEGIN PUBLIC KEY-----\n{''.join(body[1].split()) if body else ''}\n-----END PUBLIC KEY-----"
        key = serialization.load_pem_public_key(pem.encode())
    except OSError as error:
        raise UsageError(f"cannot read the key {shown}: {error.strerror}") from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise UsageError(f"{shown} is not an Ed25519 public key in PEM. The signer prints it with: supervisor key")
    return key


def to_pem(key: Ed25519PublicKey) -> str:
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


def key_id(key: Ed25519PublicKey) -> str:
    return sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).hexdigest()
