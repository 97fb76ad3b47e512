"""`swag-dist serve`."""

import ipaddress
import os
import socket
from contextlib import suppress

from swag_dist.core.store.location import Location
from swag_dist.core.store.registry import REGISTRY, is_in_mlflow, registry_store, tracking_store
from swag_dist.errors import UsageError
from swag_dist.inference.prediction.stored_model import StoredModel
from swag_dist.redaction import redact
from swag_dist.service.ray.cluster import cluster_address, connected
from swag_dist.service.serving.ingress import MOST_WAITING, TOKEN, curl_command
from swag_dist.service.serving.replica import ServeOptions
from swag_dist.terminal import Terminal
from swag_dist.training.config.machine import cpu_count

_SHOWN_CHARACTERS, _DRAINING_SECONDS = 1000, 20


def _bound(host: str, port: int) -> socket.socket:
    """It refuses connections until the service is ready and listens."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not ipaddress.ip_address(address[0]).is_loopback and not os.environ.get(TOKEN):
            raise UsageError(
                f"Others can reach {host}, so it needs a token: export {TOKEN}=$(openssl rand -hex 32)"
            )
        listener = socket.socket(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise UsageError(
            f"Can't listen at {host}:{port}: {error.strerror}. Name another --port or --host."
        ) from None
    return listener


def serve_run(
    options: ServeOptions, host: str, port: int, terminal: Terminal, verbose: bool
) -> None:
    """Serve a run until the user ends it."""
    import uvicorn

    from swag_dist.service.serving.connections import ImpatientProtocol

    address, stores = cluster_address(None), dict[str, str]()
    if is_in_mlflow(options.run):
        stores = {
            "MLFLOW_TRACKING_URI": tracking_store(),
            REGISTRY: registry_store(tracking_store()),
        }
    else:
        options = options.model_copy(update={"run": Location.of(options.run).uri})
    with _bound(host, port) as listener, suppress(KeyboardInterrupt):
        # Whatever is wrong with the run is reported before Ray starts.
        opened = StoredModel(
            options.run, trust_code=options.trust_code, device="cpu", model=options.model
        )
        example = {"rows": [opened.spec.example_row()]}
        for caveat in opened.method(options.method or opened.record.default).caveats:
            terminal.warn(caveat)
        terminal.progress("joining the cluster" if address else "starting Ray")
        with connected(address, max(cpu_count(), options.replicas), verbose, outlasts_sigterm=True):
            from swag_dist.service.ray.serve import deployed

            terminal.progress("starting the replicas")
            name = f"swag-dist-{socket.gethostname()}-{port}"
            with deployed(options, stores, name, terminal.say) as ingress:
                listener.listen(2 * MOST_WAITING)
                terminal.end_progress()
                url = f"http://{f'[{host}]' if ':' in host else host}:{port}/"
                terminal.say(
                    f"Serving {redact(options.run)} at {url}predict. {url}docs describes it, and Ctrl-C ends it."
                )
                if len(curl := curl_command(url, example)) < _SHOWN_CHARACTERS:
                    terminal.say(curl)
                settings = uvicorn.Config(
                    ingress,
                    http=ImpatientProtocol,
                    lifespan="off",
                    ws="none",
                    log_level="warning",
                    timeout_graceful_shutdown=_DRAINING_SECONDS,
                )
                uvicorn.Server(settings).run([listener])
