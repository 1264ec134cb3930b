"""A run in a bucket: trained in a local copy, uploaded as it changes, with one writer at a time.

Leases are numbered objects, and the highest number holds. Its holder rewrites it every few
seconds. Another process that sees it stay the same for long enough creates the next number,
which only one can do. No two machines' clocks are compared.
"""

import contextlib
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from onchip.core.files import write_whole
from onchip.runs import folder, formats
from onchip.runtime.errors import InputError, OnchipError
from onchip.runtime.notes import say, warn
from onchip.storage.bucket import Bucket, BucketError
from onchip.storage.remote import refresh

RENEW_EVERY_S = 5.0
EXPIRES_AFTER_S = 30.0


class Superseded(OnchipError):
    """This process's lease expired, and another process took over its run."""


class Lease:
    def __init__(self, bucket: Bucket) -> None:
        self.holder = uuid.uuid4().hex
        self._bucket, self._number, self._renewals = bucket, 0, 0
        self._stopped = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="onchip-lease", daemon=True)

    def acquire(self, dead_holder: str | None) -> bool:
        """Returns whether it was last held by `dead_holder`, a process known to have ended."""
        number, content = self._current()
        inherited = bool(dead_holder and dead_holder.encode() in content)
        if number and not inherited:
            number = self._wait_for_expiry(number, content)
        self._number = number + 1
        if not self._bucket.create(_name(self._number), self._content()) or not self._held():
            raise self._in_use()
        for older in self._numbers():
            if older < self._number:
                self._bucket.delete(_name(older))
        self._renewer.start()
        return inherited

    def confirm(self) -> None:
        """Call before each change to the run."""
        if not self._held():
            raise Superseded(
                f"Another process has taken over {self._bucket.address}, so this one stopped.",
                "The run goes on there. If it does not, repeat the command with --resume.",
            )

    def stop_renewing(self) -> None:
        self._stopped.set()
        if self._renewer.is_alive():
            self._renewer.join()

    def release(self) -> None:
        self.stop_renewing()
        with contextlib.suppress(BucketError):  # Then it expires.
            if self._held():
                self._bucket.delete(_name(self._number))

    def _wait_for_expiry(self, number: int, content: bytes) -> int:
        say(
            f"Another process holds {self._bucket.address}. Waiting up to "
            f"{EXPIRES_AFTER_S:.0f} s to see whether it is alive."
        )
        deadline = time.monotonic() + EXPIRES_AFTER_S
        while time.monotonic() < deadline:
            time.sleep(RENEW_EVERY_S / 5)
            now = self._current()
            if not now[0]:
                break
            if now != (number, content):
                raise self._in_use()
        return number

    def _in_use(self) -> InputError:
        return InputError(
            f"Another process is training in {self._bucket.address}.",
            "Wait for it to end, or choose another --out.",
        )

    def _renew(self) -> None:
        while not self._stopped.wait(RENEW_EVERY_S):
            with contextlib.suppress(BucketError):  # The next try may get through.
                if not self._held():
                    return
                self._renewals += 1
                self._bucket.write(_name(self._number), self._content())

    def _held(self) -> bool:
        number, content = self._current()
        return number == self._number and self.holder.encode() in content

    def _current(self) -> tuple[int, bytes]:
        if number := max(self._numbers(), default=0):
            try:
                return number, self._bucket.read(_name(number))
            except BucketError as error:
                if not error.missing:
                    raise
        return number, b""

    def _numbers(self) -> list[int]:
        names = (name.rpartition("/")[2] for name in self._bucket.listing(folder.LEASES))
        return [int(name) for name in names if name.isdecimal()]

    def _content(self) -> bytes:
        lease = {"holder": self.holder, "host": socket.gethostname(), "renewals": self._renewals}
        return formats.dump_json(lease)


def _name(number: int) -> str:
    return f"{folder.LEASES}/{number}"


def is_run_file(name: str) -> bool:
    """Anything else at a run's address is the user's, and is neither fetched nor deleted."""
    top, _, rest = name.partition("/")
    if top == folder.CHECKPOINTS:
        return folder.CHECKPOINT_NAME.fullmatch(rest) is not None
    return top in folder.ENTRIES


class Mirror:
    def __init__(self, bucket: Bucket, cache_folder: Path) -> None:
        """The caller holds the lock on `cache_folder`, so its last user has ended."""
        self.path = cache_folder / "run"
        self._bucket, self._lease, self._folder = bucket, Lease(bucket), cache_folder
        self._sent: dict[str, tuple[int, ...] | None] = {}
        self._sending = threading.Lock()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        try:
            self._open()
        except BaseException:
            self._lease.stop_renewing()
            if not (self._folder / "holder").exists():
                self._lease.release()
            raise
        try:
            yield
        except BaseException:
            # Must not hide why the run ended.
            try:
                self._close()
            except Superseded:
                pass
            except OnchipError as error:
                warn(f"{error.cause} {error.fix}")
            raise
        self._close()

    def _open(self) -> None:
        """A working copy is ahead of the bucket only if nobody else has held the lease since."""
        holder_file = self._folder / "holder"
        inherited = self._lease.acquire(holder_file.read_text() if holder_file.exists() else None)
        stored = {name: item for name, item in self._bucket.listing().items() if is_run_file(name)}
        if inherited and (self.path / folder.RECORD).exists():
            self._sent = dict.fromkeys(stored)
        else:
            holder_file.unlink(missing_ok=True)
            refresh(self._bucket, stored, self.path)
            self._sent = dict(self._versions())
        write_whole(holder_file, self._lease.holder.encode())

    def _close(self) -> None:
        try:
            self.send()
        except BucketError as error:
            # The lease stays in the bucket, so that the next attempt here trusts its local copy.
            raise OnchipError(
                f"{error.strerror}. The run's last changes are only in {self.path}.",
                "To send them, repeat the command on this machine with --resume.",
            ) from error
        finally:
            self._lease.stop_renewing()
        self._lease.release()
        (self._folder / "holder").unlink()
        shutil.rmtree(self.path, ignore_errors=True)

    def send(self) -> None:
        """Upload what has changed: metrics, then checkpoints, then `run.json`.

        Nothing is deleted until all else has arrived.
        """
        with self._sending:
            now = self._versions()
            changed = [name for name, version in now.items() if version != self._sent.get(name)]
            for name in sorted(changed, key=_upload_order):
                with contextlib.suppress(FileNotFoundError):  # Pruned meanwhile.
                    content = (self.path / name).read_bytes()
                    self._lease.confirm()
                    self._bucket.write(name, content)
                    self._sent[name] = now[name]
            for name in self._sent.keys() - now.keys():
                self._lease.confirm()
                self._bucket.delete(name)
                del self._sent[name]

    def _versions(self) -> dict[str, tuple[int, ...]]:
        versions: dict[str, tuple[int, ...]] = {}
        for path in self.path.rglob("[!.]*"):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file():
                    found = path.stat()
                    name = path.relative_to(self.path).as_posix()
                    versions[name] = found.st_ino, found.st_size, found.st_mtime_ns
        return versions


def _upload_order(name: str) -> tuple[bool, bool, str]:
    return name == folder.RECORD, name.startswith(folder.CHECKPOINTS), name
