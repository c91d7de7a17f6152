"""The options of a build that do not depend on its source."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nearkin.errors import InputError, NotFoundError
from nearkin.gallery.build.generation import GenerationContents
from nearkin.gallery.build.sources import SourceOptions
from nearkin.index.faiss_factory import validate_factory_string
from nearkin.paths import path_exists
from nearkin.rerank.methods.whole_gallery import GalleryMethod
from nearkin.rerank.settings import Rerank, RerankLike, resolve_method, validate_default_method
from nearkin.store.manifest import BuildRequest
from nearkin.store.staging import validate_destination
from nearkin.store.write_protection import validate_no_writes_lost

AUTOMATIC_INDEX = "auto"
_SHARDED_REASON = "it is sharded; build it again to change its items, and a server reloads it"


@dataclass(frozen=True)
class BuildOptions(SourceOptions):
    """The flags of `nearkin build`, and the keywords of `Gallery.build`.

    An option that is None is chosen by the build, or kept where the source is a gallery.
    """

    index: str | None = None
    """A FAISS factory string, or `auto` for the index that suits the size."""
    k1: int | None = None
    k2: int | None = None
    rerank: RerankLike = None
    """The gallery's default method and settings. The build chooses those that are left out."""
    shards: int | None = None
    ray: str | None = None
    """The address of a Ray cluster to distribute the work over."""
    images: Path | str | None = None
    """A directory or zip file with the items' images."""
    read_only: str | None = None
    """Reject writes, with this reason."""
    overwrite: bool = False
    """Replace a gallery that has taken no writes, or build beside other files."""
    discard_writes: bool = False
    """Replace a gallery even if it has taken writes."""

    def validate(self) -> None:
        """Reject options that are invalid for any source, before any work."""
        method = resolve_method(Rerank.parse(self.get_rerank_settings()), GalleryMethod().to_json())
        validate_default_method(method)
        if self.images and not path_exists(self.images):
            raise NotFoundError(
                f"there is no {self.images}; give the directory or zip file that holds the images"
            )

    def validate_destination(self, directory: Path, ids: Sequence[str] | None = None) -> None:
        """Reject a `directory` that may not be replaced. Pass the new items' `ids` once they are known."""
        validate_destination(directory, self.overwrite or self.discard_writes)
        if not self.discard_writes:
            validate_no_writes_lost(directory, ids)

    def apply_to_request(
        self, request: BuildRequest, contents: GenerationContents, directory: Path, images: Path | str | None
    ) -> BuildRequest:
        """Return `request` with the given index and shards, and the path of `images` for `directory`."""
        shards, item_count = request.shards, len(contents.ids)
        if self.shards is not None:
            shards = self.shards
        if not 1 <= shards <= max(item_count, 1):
            raise InputError(f"shards is {shards}; give from 1 to the number of items, {item_count}")
        read_only = self.read_only
        if shards > 1:
            read_only = read_only or _SHARDED_REASON
        request = replace(request, shards=shards, read_only=read_only, images=None)
        if images:
            request = replace(request, images=format_images_path(directory, Path(images)))
        if self.index == AUTOMATIC_INDEX:
            request = replace(request, index=None)
        elif self.index:
            dimension = contents.whitening.dimension if contents.whitening else contents.dimension
            request = replace(request, index=validate_factory_string(self.index, dimension))
        return request

    def get_rerank_settings(self) -> dict[str, Any]:
        """Return the re-ranking settings that were given."""
        return Rerank(k1=self.k1, k2=self.k2).with_fallback(Rerank.parse(self.rerank).to_json()).to_json()


def format_images_path(directory: Path, images: Path) -> str:
    """Return the path of `images`: relative if it is inside `directory`, so that it moves with that."""
    images, directory = images.resolve(), directory.resolve()
    if images.is_relative_to(directory):
        return str(images.relative_to(directory))
    return str(images)
