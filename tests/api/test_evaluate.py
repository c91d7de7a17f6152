import io
import json
import pickle
import zipfile

import httpx
import pytest

import nearkin
from api.shop import (
    IDS,
    QUERIES,
    TRUTH,
    assert_error,
    assert_ok,
    encode_npy,
    open_connection,
    read_log_events,
    read_response,
)
from servers import wait_until

FILES, NDJSON_HEADERS = {"truth": ("truth.csv", TRUTH)}, {"accept": "application/x-ndjson"}


def test_the_report_equals_that_of_the_python_call(client, gallery_directory, tmp_path):
    names = [f"q{number}" for number in range(len(QUERIES))]
    (tmp_path / "truth.json").write_text(
        json.dumps({name: IDS[20 * index :][:4] for index, name in enumerate(names)})
    )
    options = {"rerank": {"k1": 5, "k2": 2, "lambda": 0.5}, "per_query": True}
    files = {
        "truth": ("truth.json", (tmp_path / "truth.json").read_bytes()),
        "queries": ("queries.npy", encode_npy(QUERIES[::-1])),
        "query_ids": ("ids.txt", "\n".join(names[::-1])),
    }
    report = assert_ok(client.post("/evaluate", files=files, data={"options": json.dumps(options)}))
    expected = nearkin.evaluate(
        gallery_directory / "shop", tmp_path / "truth.json", queries=QUERIES, query_ids=names, **options
    )
    assert report["rerank"].items() >= options["rerank"].items()
    for side in ("baseline", "reranked"):
        assert report[side]["all"] == pytest.approx(getattr(expected, side)["all"])
    assert len(report["per_query"]) == len(QUERIES)


def test_a_ranking_under_any_file_name(client):
    files = {
        "truth": ("../../solution.csv", "id,images\nq,a b\n"),
        "ranking": ("C:\\runs\\猫 1.csv", "id,images\nq,x a b\n"),
    }
    report = assert_ok(client.post("/evaluate", files=files))
    assert (report["baseline"]["all"]["map@100"], report["reranked"]) == (pytest.approx(7 / 12), None)


def test_a_ranking_without_truth_is_scored_by_the_gallery_labels(client):
    ranking = f"id,images\n{IDS[0]},{IDS[1]} {IDS[100]} {IDS[2]}\n"
    report = assert_ok(client.post("/evaluate", files={"ranking": ("run.csv", ranking)}))
    assert report["baseline"]["all"]["map"] == pytest.approx((1 + 2 / 3) / 7)
    assert (report["files"]["ranking"], report["files"]["truth"]) == ("run.csv", None)


def test_an_error_names_the_request_field_that_resolves_it(client):
    files = {"truth": ("few.csv", "\n".join(TRUTH.splitlines()[:17]))}
    assert_error(client.post("/evaluate", files=files), 422, "`options.unlisted` ignore")
    report = assert_ok(client.post("/evaluate", files=files, data={"options": '{"unlisted": "ignore"}'}))
    assert (report["gallery"]["size"], report["baseline"]["all"]["queries"]) == (16, 16)


def test_errors_name_fields_and_keep_user_text(client):
    files = {"truth": ("--truth.csv", TRUTH)}
    options = {"options": '{"label_column": "--id-column"}'}
    lines = client.post("/evaluate", files=files, data=options, headers=NDJSON_HEADERS).text.splitlines()
    message = json.loads(lines[-1])["error"]["message"]
    assert "`options.label_column`" in message and "--label-column" not in message
    assert "'--id-column'" in message and "--truth.csv" in message


def test_an_applied_tuning_reaches_both_workers(worker_clients):
    params, options = {"gallery": "tuned"}, {"apply": True, "rerank": {"method": "gallery", "k1": 9, "k2": 4}}
    response = worker_clients[0].post(
        "/tune", params=params, files=FILES, data={"options": json.dumps(options)}, headers=NDJSON_HEADERS
    )
    *steps, last = map(json.loads, response.text.splitlines())
    assert steps[0]["progress"].keys() == {"step", "done", "total"}
    best = last["result"]["best"]["rerank"]
    assert best.items() >= options["rerank"].items()
    for client in worker_clients:

        def get_settings(client=client):
            return next(
                info["rerank"]
                for info in assert_ok(client.get("/galleries"))["galleries"]
                if info["name"] == "tuned"
            )

        wait_until(lambda: get_settings() == best)


class CreatesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_uploads_access_no_other_file(client, tmp_path):
    assert_error(
        client.post("/evaluate", files={"truth": ("gnd.pkl", pickle.dumps(CreatesFile(tmp_path / "a")))}),
        422,
        "gnd.pkl",
    )
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        file.writestr(f"../../../..{tmp_path}/b_query.txt", "x")
    error = assert_error(
        client.post("/evaluate", files={"truth": (f"{tmp_path}/c.zip", archive.getvalue())}), 422
    )
    assert "nearkin-" not in error["message"]
    assert not any(tmp_path.iterdir())
    (tmp_path / "truth.csv").write_text(TRUTH)
    assert_error(client.post("/evaluate", data={"truth": str(tmp_path / "truth.csv")}), 422, "truth")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ({"json": {"truth": "x"}}, 422, "send multipart/form-data"),
        ({"files": {"labels": "x"}}, 422, "'labels' is not a known field"),
        ({"files": [*FILES.items()] * 2}, 422, "given 2 times; send one file, or a directory"),
        ({"files": [("queries", ("a.png", "")), ("queries", ("b.png", ""))]}, 422, "POST /embed"),
        ({"data": {"options": '{"k": 1}'}}, 422, "k is not a known field"),
        ({"content": b"x", "headers": {"content-type": "multipart/form-data"}}, 400, "boundary"),
        ({"content": b"x", "headers": {"content-type": "multipart/form-data; boundary=y"}}, 400, "boundary"),
        ({"content": b"truth", "headers": {"content-type": "text/plain-form"}}, 422, "send multipart"),
        ({"files": {"truth": ("gnd.pkl", "<!DOCTYPE html>")}}, 422, "gnd.pkl is an HTML page"),
        ({"files": {"truth": ("ve\u0301rité (1).pkl", "<!DOCTYPE html>")}}, 422, "vérité (1).pkl is an HTML"),
    ],
)
def test_invalid_requests(client, arguments, status, cause):
    assert_error(client.post("/evaluate", **arguments), status, cause)


def test_a_truncated_upload_is_rejected(client):
    request = client.build_request("POST", "/evaluate", files=FILES)
    headers = {"content-type": request.headers["content-type"]}
    assert_error(client.post("/evaluate", content=request.read()[:-500], headers=headers), 400)


def test_an_error_ends_the_stream(client):
    response = client.post(
        "/evaluate", files={"truth": ("t.csv", "id,label\nnot-in-gallery,a\n")}, headers=NDJSON_HEADERS
    )
    error = json.loads(response.text.splitlines()[-1])["error"]
    assert error["code"] == "invalid_input"
    assert "not-in-gallery" in error["message"] and IDS[0] in error["message"]


def start_suspended_evaluation(server, headers):
    """Start an evaluation, suspend its process, and return the connection and the process."""
    wait_until(lambda: not server.find_child_processes("nearkin-job"))
    request, connection = (
        httpx.Request("POST", server.url, files=FILES, headers=headers),
        open_connection(server),
    )
    connection.request("POST", "/evaluate", request.read(), dict(request.headers))
    (job,) = wait_until(lambda: server.find_child_processes("nearkin-job"))
    job.suspend()
    return connection, job


@pytest.mark.parametrize(("headers", "status"), [({}, 499), (NDJSON_HEADERS, 200)])
def test_an_evaluation_stops_when_its_client_disconnects(server, worker_clients, headers, status):
    connection, job = start_suspended_evaluation(server, headers | {"x-request-id": f"disconnected-{status}"})
    for client in worker_clients:
        assert_ok(client.post("/search", json={"id": IDS[0]}))
    connection.close()
    wait_until(lambda: not job.is_running())
    lines = wait_until(
        lambda: [
            line for line in read_log_events(server) if line.get("request_id") == f"disconnected-{status}"
        ]
    )
    assert [line["status"] for line in lines] == [status]


def test_a_crashed_job_fails_only_its_request(server):
    workers, (connection, job) = server.workers, start_suspended_evaluation(server, {})
    job.kill()
    assert_error(read_response(connection), 422, "crash")
    assert server.workers == workers
    assert_ok(server.client.post("/search", json={"id": IDS[0]}))
