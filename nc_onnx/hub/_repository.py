"""List and download a repository's files through huggingface_hub, and explain its errors."""

from __future__ import annotations

import contextlib
import glob
import importlib
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from nc_onnx.errors import HubError, import_extra
from nc_onnx.files import atomic_write, real_path, reason
from nc_onnx.hub._address import Address
from nc_onnx.progress import announce, is_progress_shown
from nc_onnx.telemetry import importing_hub

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class Repository:
    """One commit of a repository. If the Hub cannot be reached, it is the one in the cache.

    Attributes:
        commit: Its hash.
        files: The paths of its files, whether or not they have been downloaded.
        task: What the model's card says that it does, such as "text-classification", or "".
    """

    def __init__(self, address: Address) -> None:
        self.address = address
        with importing_hub():
            self._hub = import_extra("huggingface_hub", "hub", f"The model {address}")
            self._settings = importlib.import_module("huggingface_hub.constants")
        self._errors = importlib.import_module("huggingface_hub.errors")
        #: Why the Hub gave no answer, if it gave none.
        self._outage: Exception | None = None
        self._is_revision_noted = False
        self.task = ""
        announce(f"Fetching {address}")
        try:
            self._list_on_the_hub()
        except Exception as error:  # Each release of the library has its own for a lost connection.
            if self._refusal(error):
                raise self._explained(error) from error
            self._outage = error
            self._list_in_the_cache()

    @property
    def snapshot(self) -> Path:
        """The folder in the Hub's cache to which the files are downloaded."""
        folder = "--".join(["models", *self.address.repository.split("/")])
        return real_path(self._settings.HF_HUB_CACHE) / folder / "snapshots" / self.commit

    @property
    def assets(self) -> Path:
        """The folder for what we derive from this commit, in the library's cache of assets."""
        cache = real_path(self._settings.HF_ASSETS_CACHE)
        return cache / "nc_onnx" / self.address.repository / self.commit

    def download(self, names: Collection[str]) -> None:
        """Bring these files into `snapshot`, unless they are there."""
        if names and self._outage is None and not self._is_revision_noted:
            # Asked by the revision's name, the cache notes its commit, for use without a network.
            self._download(names, self.address.revision)
            self._is_revision_noted = True
        if (missing := self._missing(names)) and self._outage is None:
            self._download(missing, self.commit)
        # If the connection is lost meanwhile, the library returns whatever the cache has.
        for name in self._missing(names):
            raise self._explained(self._outage or ConnectionError(f"{name} did not arrive"))

    def _missing(self, names: Collection[str]) -> list[str]:
        return [name for name in names if not (self.snapshot / name).is_file()]

    def _download(self, names: Collection[str], revision: str | None) -> None:
        patterns = list(map(glob.escape, names))
        try:
            with self._bars():
                self._hub.snapshot_download(
                    self.address.repository, revision=revision, allow_patterns=patterns
                )
        except Exception as error:
            raise self._explained(error) from error

    def _list_on_the_hub(self) -> None:
        info = self._hub.HfApi().model_info(
            self.address.repository,
            revision=self.address.revision,
            timeout=self._settings.HF_HUB_ETAG_TIMEOUT,
        )
        self.commit: str = info.sha
        self.files: list[str] = sorted(file.rfilename for file in info.siblings or ())
        self.task = info.pipeline_tag or ""
        with contextlib.suppress(OSError):  # A cache may be read-only.
            atomic_write(self.assets / "files.txt", "\n".join(self.files))

    def _list_in_the_cache(self) -> None:
        assert self._outage is not None
        try:
            snapshot = self._hub.snapshot_download(
                self.address.repository,
                revision=self.address.revision,
                allow_patterns=[],
                local_files_only=True,
            )
        except FileNotFoundError:
            raise self._explained(self._outage) from self._outage
        self.commit = Path(snapshot).name
        # The snapshot alone cannot show that a download was cut short. It has to serve, though,
        # if another program made it.
        if (listing := self.assets / "files.txt").is_file():
            self.files = listing.read_text(encoding="utf-8").splitlines()
        else:
            cached = (file for file in self.snapshot.rglob("*") if file.is_file())
            self.files = sorted(file.relative_to(self.snapshot).as_posix() for file in cached)

    @contextlib.contextmanager
    def _bars(self) -> Iterator[None]:
        """Let the library draw its progress bars only where we would draw ours."""
        bars = importlib.import_module("huggingface_hub.utils")
        is_shown = is_progress_shown() and sys.stderr.isatty()
        is_users_choice = self._settings.HF_HUB_DISABLE_PROGRESS_BARS is not None
        with contextlib.ExitStack() as stack:
            if not (is_shown or is_users_choice or bars.are_progress_bars_disabled()):
                bars.disable_progress_bars()
                stack.callback(bars.enable_progress_bars)
            yield

    def _refusal(self, error: BaseException) -> str:
        """Return the cause and the remedy if the Hub said no, or "" if it gave no answer."""
        repository = self.address.repository
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, self._errors.GatedRepoError):
            page = f"{self._settings.ENDPOINT}/{repository}"
            return f"{repository} is gated. Ask for access at {page}, and then {_LOG_IN}."
        # huggingface_hub's own addresses have the path after the revision.
        order = " A path goes before the @." if "/" in (self.address.revision or "") else ""
        if isinstance(error, self._errors.RevisionNotFoundError):
            return (
                f"{repository} has no revision {self.address.revision!r}. End the address with "
                "one of its branches, tags or commits, or leave out the @ for the main branch."
                + order
            )
        # The Hub does not say whether a repository that it will not show exists.
        if status in (401, 403, 404) or isinstance(error, self._errors.HFValidationError):
            at = f" at the revision {self.address.revision!r}" if self.address.revision else ""
            return (
                f"The Hub shows no model {repository}{at}. Check the name.{order} If the model is "
                f"private, or your token is no longer valid, {_LOG_IN}."
            )
        return ""

    def _explained(self, error: BaseException) -> HubError:
        # The library wraps a failed request in an error which says that the cache lacks the file.
        if isinstance(error, self._errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status = getattr(getattr(error, "response", None), "status_code", None)
        if refusal := self._refusal(error):
            text = refusal
        elif isinstance(error, self._errors.OfflineModeIsEnabled):
            text = (
                "It is not whole in the cache, and HF_HUB_OFFLINE forbids a download. Unset that."
            )
        elif status is not None:
            text = f"The Hub answers with status {status}. Try again later, or {_LOG_IN}."
        elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            text = (
                f"The cache {self._settings.HF_HUB_CACHE} cannot be written: {reason(error)}. "
                "Set HF_HOME to a writable folder with enough free space."
            )
        else:
            text = (
                f"It is not whole in the cache, and {self._settings.ENDPOINT} cannot be reached "
                f"({reason(error)}). Check the network and any proxy, or give a local folder."
            )
        return HubError(f"Cannot fetch {self.address}. {text}")
