"""A federation's keys: a TLS certificate for the coordinator, and a signing key for each site."""

import datetime
import ipaddress
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from models.errors import ModelError

COORDINATOR, CERTIFICATE, ADDRESS, PRIVATE_KEY = (
    "coordinator",
    "coordinator.crt",
    "address",
    "private.key",
)
_VALID_DAYS = 825


def parse_address(address: str) -> tuple[str, int]:
    parts = re.fullmatch(r"([A-Za-z0-9.\-]+):(\d{1,5})", address)
    if not parts or not 0 < int(parts[2]) < 65536:
        raise ModelError(f"{address!r} is not HOST:PORT, such as research.example.org:8443")
    return parts[1], int(parts[2])


def make_keys(directory: Path, address: str, sites: Sequence[str]) -> dict[str, Path]:
    """Create a key directory for the coordinator and each site, leaving existing ones unchanged."""
    host, _ = parse_address(address)
    for name in sites:
        if not re.fullmatch(r"\w[\w.\-]{0,63}", name):
            raise ModelError(f"name a site with letters, digits, - and _, not {name!r}")
    coordinator_directory = directory / COORDINATOR
    if (coordinator_directory / ADDRESS).exists() and (
        previous := (coordinator_directory / ADDRESS).read_text().strip()
    ) != address:
        raise ModelError(
            f"{directory} holds keys for {previous}; give that, or use another directory"
        )
    if not (coordinator_directory / ADDRESS).exists():
        key = _create_key(coordinator_directory)
        (coordinator_directory / CERTIFICATE).write_bytes(_create_certificate(key, host))
        (coordinator_directory / "sites").mkdir()
        (coordinator_directory / ADDRESS).write_text(address + "\n")
    created = {COORDINATOR: coordinator_directory}
    for name in sites:
        if not (registration := coordinator_directory / "sites" / f"{name}.pub").exists():
            created[name] = directory / "sites" / name
            key = _create_key(created[name])
            for shared in (CERTIFICATE, ADDRESS):
                (created[name] / shared).write_bytes((coordinator_directory / shared).read_bytes())
            registration.write_bytes(serialize_public_key(key.public_key()))
    return created


def serialize_public_key(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )


def _create_key(directory: Path) -> ec.EllipticCurvePrivateKey:
    if directory.exists():
        raise ModelError(f"{directory} exists already; remove it to make a new key")
    directory.mkdir(mode=0o700, parents=True)
    key = ec.generate_private_key(ec.SECP384R1())
    descriptor = os.open(directory / PRIVATE_KEY, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    with os.fdopen(descriptor, "wb") as file:
        encoding, layout = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        file.write(key.private_bytes(encoding, layout, serialization.NoEncryption()))
    return key


def _create_certificate(key: ec.EllipticCurvePrivateKey, host: str) -> bytes:
    """Create a self-signed certificate, which each site pins instead of trusting a CA."""
    try:
        address: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        address = x509.DNSName(host)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "slidemaps coordinator")])
    yesterday = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)
    expiry = yesterday + datetime.timedelta(days=_VALID_DAYS)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), yesterday, expiry
    ).add_extension(x509.SubjectAlternativeName([address]), critical=False)
    return builder.sign(key, hashes.SHA384()).public_bytes(serialization.Encoding.PEM)


@dataclass(frozen=True)
class Keys:
    """The key directory of the coordinator or of one site."""

    directory: Path
    address: str

    @classmethod
    def read(cls, directory: Path, is_coordinator: bool) -> "Keys":
        is_complete = all(
            (directory / name).is_file() for name in (CERTIFICATE, ADDRESS, PRIVATE_KEY)
        )
        if not is_complete or (directory / "sites").is_dir() != is_coordinator:
            expected = COORDINATOR if is_coordinator else "sites/NAME"
            raise ModelError(
                f"{directory} is not the directory {expected} that `federate keys` made"
            )
        keys = cls(directory, (directory / ADDRESS).read_text().strip())
        try:
            keys.load_private_key()
            keys.load_site_keys()
            x509.load_pem_x509_certificate((directory / CERTIFICATE).read_bytes())
        except ValueError as error:
            raise ModelError(
                f"a key in {directory} is damaged; copy the directory again"
            ) from error
        parse_address(keys.address)
        return keys

    def load_private_key(self) -> ec.EllipticCurvePrivateKey:
        key = serialization.load_pem_private_key((self.directory / PRIVATE_KEY).read_bytes(), None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError("not an elliptic-curve key")
        return key

    def load_site_keys(self) -> dict[str, bytes]:
        sites = {}
        for path in sorted(self.directory.glob("sites/[!.]*.pub")):
            key = serialization.load_pem_public_key(path.read_bytes())
            if not isinstance(key, ec.EllipticCurvePublicKey):
                raise ValueError("not an elliptic-curve key")
            sites[path.stem] = serialize_public_key(key)
        return sites
