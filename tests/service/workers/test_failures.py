import errno
import os
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

from swag_dist import SwagError
from swag_dist.core.distributed.mesh import Axis, Mesh
from swag_dist.core.store import location
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import ConnectError, is_transient
from swag_dist.service.workers.connection import check_connection, nccl_networks
from swag_dist.service.workers.failures import classified
from swag_dist.service.workers.reporter import RankLog
from swag_dist.training.config.sections.train import TrainConfig
from swag_dist.training.data_parallel import DataParallel
from swag_dist.user_code import wrap_user_errors
from tests.support.ranks import on_ranks

RUN = RunFolder(Location("/runs/any"))
BATCH = {"x": torch.ones(2, 3), "y": torch.ones(2)}


def failure_of(action, world=None):
    with pytest.raises(Exception) as raised:
        action()
    return classified(raised.value, RUN, world or Mesh.create().world)


@pytest.mark.parametrize(("code", "passes"), [(214, True), (719, True), (710, False), (700, False)])
def test_a_gpu_s_fault_is_tried_again_but_not_the_program_s(code, passes):
    error = torch.AcceleratorError("CUDA error: something\nadvice")
    error.error_code = code  # ECC, a failed launch, a failed assertion, an illegal address
    assert is_transient(classified(error, RUN, Axis())) == passes
    with pytest.raises(SwagError) as in_the_model, wrap_user_errors("The model"):
        raise error
    assert is_transient(in_the_model.value) == passes


@pytest.mark.parametrize(("code", "passes"), [(errno.EIO, True), (errno.ENOSPC, False)])
def test_a_storage_fault_is_tried_again_but_not_a_full_disk(tmp_path, monkeypatch, code, passes):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(location, "write_atomically", fail)
    assert is_transient(failure_of(lambda: Location.of(tmp_path / "a").write_bytes(b""))) == passes


def wrapped(loss):
    parallel = DataParallel(nn.Linear(3, 1), loss, TrainConfig(batch_size=4))
    parallel.regroup(Mesh.create().world)
    parallel.wrap(BATCH, 0)
    return parallel


def own_errors():
    def in_place(model, batch):
        return model(batch["x"]).exp().mul_(2).sum()

    def misleading(model, batch):
        raise RuntimeError("NCCL and gloo: connection reset")

    return [
        is_transient(failure_of(lambda loss=loss: wrapped(loss))) for loss in (in_place, misleading)
    ]


def test_a_model_s_own_error_is_never_taken_for_a_lost_worker():
    assert on_ranks(2, own_errors) == [[False, False]] * 2


def leave_or_go_on(folder):
    """Rank 1 ends in the middle. Rank 0 notes what it makes of that."""
    parallel, world = wrapped(lambda model, batch: model(batch["x"]).sum()), Mesh.create().world
    if dist.get_rank() == 0:
        actions = (
            lambda: parallel.backward(BATCH, 0),
            lambda: world.all_gather_object(None),
            lambda: check_connection(world, torch.device("cpu")),
        )
        (folder / "kinds").write_text(
            " ".join(type(failure_of(action)).__name__ for action in actions)
        )
    os._exit(dist.get_rank() == 0)


def test_a_lost_peer_is_tried_again_but_not_a_failure_to_connect(tmp_path):
    with pytest.raises(AssertionError, match="a rank died"):
        on_ranks(2, leave_or_go_on, tmp_path)
    assert (tmp_path / "kinds").read_text() == "LostWorkerError LostWorkerError ConnectError"
    assert not is_transient(ConnectError.because("NCCL error: unhandled system error"))


def go_on_without_a_group(folder):
    """Rank 1 ends, and rank 0's group is destroyed, as Ray does it. Rank 0 notes what follows."""
    parallel, world = wrapped(lambda model, batch: model(batch["x"]).sum()), Mesh.create().world
    if world.rank == 0:
        with pytest.raises(RuntimeError) as in_flight:
            parallel.backward(BATCH, 0)
        dist.destroy_process_group()
        later = (lambda: world.all_gather_object(None), dist.barrier, lambda: Mesh.create(chains=2))
        failures = [classified(in_flight.value, RUN, world)]
        failures += [failure_of(action, world) for action in later]
        (folder / "kinds").write_text(" ".join(type(failure).__name__ for failure in failures))
    os._exit(world.rank == 0)


def test_whatever_follows_the_loss_of_the_process_group_is_tried_again(tmp_path):
    with pytest.raises(AssertionError, match="a rank died"):
        on_ranks(2, go_on_without_a_group, tmp_path)
    assert (tmp_path / "kinds").read_text().split() == ["LostWorkerError"] * 4


def test_a_log_goes_on_after_a_restart_and_holds_no_password(tmp_path):
    for text in ("first", "then https://me:hunter2@host/"):
        log = RankLog(Location.of(tmp_path / "log"))
        with log.capturing():
            print(text)
        print("not this")
        log.flush()
    assert (tmp_path / "log").read_text() == "first\nthen https://host/\n"


def connection():
    return str(check_connection(Mesh.create().world, torch.device("cpu")))


def test_the_log_names_the_transport_and_its_bandwidth():
    assert re.fullmatch(
        r"all-reduce of 2 ranks: \d+\.\d\d GB/s through gloo", on_ranks(2, connection)[0]
    )
    log = "h:1:2 [0] NCCL INFO NET/Socket : Using [0]eth0\nh:1:2 [0] NCCL INFO Using network AWS Libfabric\n"
    assert nccl_networks(2 * log) == "AWS Libfabric"
