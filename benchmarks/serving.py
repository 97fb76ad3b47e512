"""`swag-dist serve` against `mlflow models serve`, with 32 clients that send one row each.

    python -m benchmarks.serving [RUN TABLE]

Without arguments it fits a made-up table of 10 numbers and 2 categories. The clients share the machine.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httptools
import numpy as np
import pandas as pd
import psutil

from benchmarks.measure import report
from swag_dist.mlflow_settings import apply_defaults
from tests.support.servers import free_port, serving

CLIENTS, TURNS, REQUESTS, LONG_RUN = 32, 3, 1500, 20_000


class Response:
    """httptools calls these as it parses. Other clients would take more time than the server."""

    def __init__(self) -> None:
        self.body, self.is_whole = b"", False

    def on_body(self, part: bytes) -> None:
        self.body += part

    def on_message_complete(self) -> None:
        self.is_whole = True


async def load(port: int, path: str, bodies: list[bytes]) -> tuple[float, list[float], list[bytes]]:
    """Requests a second, each one's seconds, and the answers."""
    seconds, answers, left = [], [b""] * len(bodies), iter(enumerate(bodies))
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nContent-Type: application/json\r\n"

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index, body in left:
            started, parser = (
                time.perf_counter(),
                httptools.HttpResponseParser(response := Response()),
            )
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            while not response.is_whole:
                part = await reader.read(1 << 16)
                assert part, "the server hung up"
                parser.feed_data(part)
            assert parser.get_status_code() == 200, response.body
            seconds.append(time.perf_counter() - started)
            answers[index] = response.body
        writer.close()

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return len(bodies) / (time.perf_counter() - started), seconds, answers


def megabytes(pid: int) -> float:
    root = psutil.Process(pid)
    return (
        sum(process.memory_full_info().uss for process in (root, *root.children(recursive=True)))
        / 1e6
    )


def fitted(folder: Path) -> tuple[Path, Path]:
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(2000, 10)).round(3)).add_prefix("x")
    table = table.assign(
        colour=generator.choice(list("rgb"), 2000), size=generator.choice(list("sml"), 2000)
    )
    table["y"] = table.x0 * table.x1 + (table.colour == "r") + generator.normal(size=2000) > 0.5
    table.to_csv(folder / "table.csv", index=False)
    fit = ["fit", folder / "table.csv", "--target", "y", f"run.storage={folder}"]
    subprocess.run([sys.executable, "-m", "swag_dist", *fit], check=True, stdout=subprocess.DEVNULL)
    return folder / "table", folder / "table.csv"


def compare(run: Path, table: Path) -> None:
    note, ports = json.loads((run / "mlflow.json").read_text()), (free_port(), free_port())
    rows = json.loads(
        pd.read_csv(table).sample(REQUESTS, replace=True, random_state=0).to_json(orient="records")
    )
    env = os.environ | {
        "MLFLOW_TRACKING_URI": note["uri"],
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    ours = [sys.executable, "-m", "swag_dist", "serve", run, "--port", ports[0]]
    theirs = [
        "mlflow",
        "models",
        "serve",
        "-m",
        f"runs:/{note['run_id']}/model",
        "--env-manager",
        "local",
        "--port",
        ports[1],
    ]
    cases = {
        "swag-dist serve": (
            ports[0],
            "/predict",
            [json.dumps({"rows": [row]}).encode() for row in rows],
        ),
        "mlflow models serve": (
            ports[1],
            "/invocations",
            [json.dumps({"dataframe_records": [row]}).encode() for row in rows],
        ),
    }
    with (
        serving(ours, f"http://127.0.0.1:{ports[0]}/health", env) as server,
        serving(theirs, f"http://127.0.0.1:{ports[1]}/ping", env),
    ):
        turns = [[asyncio.run(load(*case)) for case in cases.values()] for _ in range(TURNS + 1)][
            1:
        ]
        rates = np.median([[result[0] for result in turn] for turn in turns], 0)
        for index, name in enumerate(cases):
            median, tail = 1000 * np.quantile([turn[index][1] for turn in turns], [0.5, 0.99])
            report(
                name,
                f"{rates[index]:,.0f} a second",
                f"median {median:.0f} ms, 99th percentile {tail:.0f} ms",
            )
        frames = [
            pd.DataFrame([json.loads(body)["predictions"][0] for body in case[2]])
            for case in turns[0]
        ]
        numbers = frames[0].select_dtypes("number").columns.drop("unfamiliarity")
        difference = (
            (frames[0][numbers] - frames[1][numbers]).abs() / frames[1][numbers].abs().max()
        ).max(axis=None)
        report(
            "ours over MLflow's",
            f"{rates[0] / rates[1]:.1f}×",
            f"values differ by {difference:.0e}",
        )
        before, (port, path, bodies) = megabytes(server.pid), cases["swag-dist serve"]
        asyncio.run(load(port, path, (bodies * (LONG_RUN // REQUESTS + 1))[:LONG_RUN]))
        report(
            f"memory over {LONG_RUN:,} requests",
            f"{before:,.0f} to {megabytes(server.pid):,.0f} MB",
            "all processes",
        )


if __name__ == "__main__":
    apply_defaults()
    with tempfile.TemporaryDirectory() as folder:
        compare(*(map(Path, sys.argv[1:]) if sys.argv[1:] else fitted(Path(folder))))
