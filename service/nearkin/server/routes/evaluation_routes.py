"""The routes that evaluate, tune, and fit on ground truth."""

import asyncio
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import File, Form, Request, UploadFile
from starlette.responses import Response

from nearkin.core import Layout
from nearkin.evaluation import evaluator, tuning
from nearkin.evaluation.fit_validation import fit
from nearkin.evaluation.reports import Report, Tuning
from nearkin.models.evaluation import TruthOptions
from nearkin.models.galleries import FitResult
from nearkin.rerank.settings import Rerank, RerankBody
from nearkin.server.http.job_responses import JOB_RESPONSES, run_job
from nearkin.server.http.routing import (
    REQUIRES_WRITE,
    GalleryDependency,
    make_router,
    require_write_permission,
)
from nearkin.server.http.uploads import (
    JsonField,
    UploadDirectory,
    parse_json_field,
    save_upload,
    validate_form_fields,
)
from nearkin.server.workers.gallery_jobs import JobFunction
from nearkin.server.workers.served_gallery import ServedGallery

router = make_router("evaluation")

TruthFile = Annotated[
    UploadFile | None, File(description="Ground truth. Default: labels from metadata or file names.")
]
QueriesFile = Annotated[
    UploadFile | None, File(description="Query vectors. Default: the gallery's own queries or items.")
]
QueryIdsFile = Annotated[UploadFile | None, File(description="One query id a line.")]
RankingFile = Annotated[
    UploadFile | None, File(description="Ranked lists or a rank matrix, to score instead of the gallery.")
]


class _SharedOptions(TruthOptions):
    rerank: RerankBody | None = None
    layout: Layout | None = None


class EvaluateOptions(_SharedOptions):
    """The field `options` of /evaluate."""

    per_query: bool = False


class TuneOptions(_SharedOptions):
    """The field `options` of /tune."""

    apply: bool = False


class FitOptions(TruthOptions):
    """The field `options` of /fit/truth."""

    layout: Layout | None = None
    by: str | None = None
    force: bool = False


@router.post("/evaluate", response_model=Report, responses=JOB_RESPONSES)
async def evaluate(
    request: Request,
    served: GalleryDependency,
    directory: UploadDirectory,
    truth: TruthFile = None,
    queries: QueriesFile = None,
    query_ids: QueryIdsFile = None,
    ranking: RankingFile = None,
    options: Annotated[UploadFile | str | None, JsonField(EvaluateOptions), Form()] = None,
) -> Response:
    """Score the gallery against ground truth, with and without re-ranking."""
    parsed_options = await parse_json_field(EvaluateOptions, options)
    files = {"truth": truth, "queries": queries, "query_ids": query_ids, "ranking": ranking}
    return await _run_with_uploads(request, served, directory, evaluator.evaluate, files, parsed_options)


@router.post("/tune", response_model=Tuning, responses=JOB_RESPONSES)
async def tune(
    request: Request,
    served: GalleryDependency,
    directory: UploadDirectory,
    truth: TruthFile = None,
    queries: QueriesFile = None,
    query_ids: QueryIdsFile = None,
    options: Annotated[UploadFile | str | None, JsonField(TuneOptions), Form()] = None,
) -> Response:
    """Find the best re-ranking settings. `apply` makes them the default, and requires a read-write key."""
    parsed_options = await parse_json_field(TuneOptions, options)
    if parsed_options.apply:
        await require_write_permission(request)
    files = {"truth": truth, "queries": queries, "query_ids": query_ids}
    return await _run_with_uploads(request, served, directory, tuning.tune, files, parsed_options)


@router.post("/fit/truth", response_model=FitResult, responses=JOB_RESPONSES, dependencies=REQUIRES_WRITE)
async def fit_on_ground_truth(
    request: Request,
    served: GalleryDependency,
    directory: UploadDirectory,
    truth: TruthFile = None,
    queries: QueriesFile = None,
    query_ids: QueryIdsFile = None,
    options: Annotated[UploadFile | str | None, JsonField(FitOptions), Form()] = None,
) -> Response:
    """Learn a whitening from the items' labels or clusters, and apply it if the ground truth gains."""
    parsed_options = await parse_json_field(FitOptions, options)
    files = {"truth": truth, "queries": queries, "query_ids": query_ids}
    function = partial(fit, **dict(parsed_options), **await _save_uploads(request, directory, files))
    return await run_job(request, served, function, reads_uploads=True, is_compaction=True)


async def _run_with_uploads(
    request: Request,
    served: ServedGallery,
    directory: Path,
    function: JobFunction,
    files: dict[str, UploadFile | None],
    options: _SharedOptions,
) -> Response:
    arguments = {**dict(options), "rerank": Rerank.parse(options.rerank).to_json()}
    arguments |= await _save_uploads(request, directory, files)
    return await run_job(request, served, partial(function, **arguments), reads_uploads=True)


async def _save_uploads(
    request: Request, directory: Path, files: dict[str, UploadFile | None]
) -> dict[str, Any]:
    """Save the uploaded `files` in `directory`, and return the path of each by its field name."""
    await validate_form_fields(request, *files, "options")
    paths = {}
    for name, file in files.items():
        if file and (file.filename or file.size):  # A browser sends an empty part for a blank file input.
            paths[name] = str(await asyncio.to_thread(save_upload, file, directory / name))
    return paths
