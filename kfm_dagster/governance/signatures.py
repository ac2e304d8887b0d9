"""SSH signatures, made and checked by OpenSSH's `ssh-keygen`."""

import base64
import binascii
import subprocess
from collections.abc import Iterable
from pathlib import Path
from shutil import which
from tempfile import TemporaryDirectory

from kfm_dagster.model.errors import MissingExtra, UsageError

NAMESPACE = "kfm-approval"
MOST_BYTES = 16 << 10


def public_key(line: object) -> str:
    """The type and the key from a line of a `.pub` file, without its comment."""
    words = (
        line.lstrip("\ufeff").split() if isinstance(line, str) and len(line.strip().splitlines()) == 1 else []
    )
    try:
        # A key's bytes begin with its type.
        named = base64.b64decode(words[1], validate=True)[4:].startswith(words[0].encode())
    except (IndexError, binascii.Error, ValueError):
        named = False
    if not named:
        # The text is not quoted, since it may be a private key.
        raise UsageError(
            "Each of Governance's approvers must be the text of one SSH public key, such as "
            "'ssh-ed25519 AAAA...'. It is the one line in the .pub file."
        )
    return " ".join(words[:2])


def sign(statement: str, key: Path) -> str:
    """`ssh-keygen` asks on the terminal for a passphrase, and uses the agent if `key` is a public key."""
    done = _ssh_keygen(statement, "sign", "-f", str(key.absolute()))
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
        raise UsageError(f"ssh-keygen could not sign with {key}. {' '.join(cause)}")
    return done.stdout.decode()


def signer(statement: str, signature: str, keys: Iterable[str]) -> str | None:
    """The one of these keys that made this signature of this statement."""
    with TemporaryDirectory(prefix="kfm-") as folder:
        signed, allowed = Path(folder, "signature"), Path(folder, "signers")
        signed.write_text(signature, encoding="utf-8")
        for key in keys:
            allowed.write_text(f"approver {key}\n", encoding="utf-8")
            checked = _ssh_keygen(
                statement, "verify", "-f", str(allowed), "-I", "approver", "-s", str(signed)
            )
            if not checked.returncode:
                return key
    return None


def _ssh_keygen(statement: str, action: str, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    if (program := which("ssh-keygen")) is None:
        raise MissingExtra("Signed approvals need ssh-keygen. Install OpenSSH's client, 8.2 or later.")
    command = [program, "-Y", action, "-n", NAMESPACE, *arguments]
    return subprocess.run(command, input=statement.encode(), capture_output=True, check=False)
