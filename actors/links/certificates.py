"""Making TLS certificates from a secret, so that all who hold it can trust each other.

The authority's key is derived from the secret. Each holder makes a key of its own, which never
leaves it, and signs that with the authority's. So no key or certificate has to be handed out.
"""

import datetime
import hmac
import ipaddress
from collections.abc import Sequence

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from .tls import Credentials

_AUTHORITY = x509.Name.from_rfc4514_string("CN=Stampflow CA")
#: They hold for as long as the secret does, whatever the nodes' clocks say.
_FROM, _UNTIL = datetime.datetime(1970, 1, 2), datetime.datetime(9999, 12, 31)
#: The bit of a key's usage that lets it sign certificates.
_KEY_CERT_SIGN = 5


def derive_credentials(secret: bytes, names: Sequence[str] = ("stampflow",)) -> Credentials:
    """Return a new key, with a certificate for these host names and IP addresses."""
    number = int.from_bytes(hmac.digest(secret, b"stampflow authority", "sha256"))
    authority = ec.derive_private_key(number // 2 + 1, ec.SECP256R1())  # Below the curve's order.
    key = ec.generate_private_key(ec.SECP256R1())

    def sign(
        subject: x509.Name, holder: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        public, serial = holder.public_key(), x509.random_serial_number()
        builder = x509.CertificateBuilder(_AUTHORITY, subject, public, serial, _FROM, _UNTIL)
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(authority, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    signs_certificates = x509.KeyUsage(*(bit == _KEY_CERT_SIGN for bit in range(9)))
    ca_certificate = sign(_AUTHORITY, authority, x509.BasicConstraints(True, 0), signs_certificates)
    certificate = sign(
        x509.Name.from_rfc4514_string("CN=stampflow"),
        key,
        x509.SubjectAlternativeName(list(map(_to_general_name, names))),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]),
    )
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Credentials(ca_certificate, certificate, private, names[0])


def _to_general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)
