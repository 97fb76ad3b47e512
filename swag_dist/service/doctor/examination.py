"""Makes the doctor's checks in order, and prints a line for each. The quick ones load no torch."""

import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import psutil

from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import SwagError
from swag_dist.service.doctor.tracking import check_tracking
from swag_dist.service.findings import Finding
from swag_dist.service.jobs.launch import Launcher
from swag_dist.service.machines import Machine, check_machines, this_machine
from swag_dist.service.ray.cluster import cluster_address, connected
from swag_dist.terminal import Terminal
from swag_dist.training.config.load import change
from swag_dist.training.config.machine import cpu_count
from swag_dist.training.config.schema import Config

if TYPE_CHECKING:  # Ray reads its settings on import, so that waits until `connected` has made them
    from swag_dist.service.ray.capacity import Needs

_COLLECTIVE_SECONDS = 120


@dataclass(frozen=True)
class Scope:
    """What the doctor is asked for.

    Attributes:
        is_quick: only the checks that need no workers, which `submit` makes.
        has_job: whether the config is a job of the user's, to be rehearsed. Otherwise it only holds settings.
        all_workers: whether to take a worker for each GPU, or else for each node, in place of `scaling.workers`.
    """

    is_quick: bool = False
    has_job: bool = False
    all_workers: bool = False


class Examination:
    """One run of the doctor, on the cluster that this process is connected to."""

    def __init__(self, launcher: Launcher, scope: Scope) -> None:
        self._launcher, self._config, self._scope = launcher, launcher.config, scope
        self.scratch = Location.of(self._config.run.storage) / f".doctor-{uuid.uuid4().hex[:8]}"
        # A job's driver takes as long to get this far.
        self._starting = time.time() - psutil.Process().create_time()
        self._machines: Mapping[str, Machine] = {}
        self._failed: set[str] = set()
        self._cuda = False
        self._needs: Needs  # the workers that there is room for

    def findings(self) -> Iterator[Finding]:
        """Yield each finding as soon as it is known."""
        stages = [self._room, self._collectives, self._tiny_job]
        if self._scope.has_job:
            stages.append(self._rehearsal)
        for stage in [self._nodes] if self._scope.is_quick else stages:
            for finding in stage():
                if finding.has_failed:
                    self._failed.add(finding.check)
                yield finding

    def _lacks(self, *checks: str) -> str | None:
        """Say why a stage that needs these checks is skipped, if it is."""
        failed = [check for check in checks if check in self._failed]
        return f"as the check of the {failed[0]} failed" if failed else None

    def _room(self) -> Iterator[Finding]:
        """Ask for the workers, and check the nodes while an autoscaler must keep them."""
        from swag_dist.service.ray.capacity import Needs
        from swag_dist.service.ray.nodes import gpu_memory

        try:
            with self._launcher.room() as (self._cuda, room):
                memory = f" with {gpu_memory(room) / 1e9:.0f} GB" if self._cuda else ""
                self._needs = replace(
                    Needs.of(self._config, self._cuda), least=room.granted, most=room.granted
                )
                found = [
                    Finding("workers", f"there is room for {self._needs}{memory}"),
                    *self._nodes(),
                ]
        except SwagError as error:
            found = [Finding("workers", str(error), "FAILED"), *self._nodes()]
        yield from found

    def _nodes(self) -> Iterator[Finding]:
        from swag_dist.service.doctor.storage import check_storage
        from swag_dist.service.ray.capacity import Needs, gpu_count
        from swag_dist.service.ray.nodes import nccl_reach, on_each_node

        self._launcher.terminal.progress("checking the nodes", is_minor=True)
        cuda = self._cuda or (self._config.scaling.device != "cpu" and gpu_count() > 0)
        self._machines, errors = on_each_node(this_machine, cuda)
        for node, error in errors.items():
            remedy = "Give it the same packages as the other nodes, swag-dist's among them."
            yield Finding("versions", f"swag-dist can't run on {node}: {error}", "FAILED", remedy)
        yield from check_machines(self._machines, nccl_reach(Needs.of(self._config, cuda)))
        yield from check_storage(self.scratch, cuda, errors, timed=not self._scope.is_quick)
        tracking = check_tracking(self._config, len(self._machines))
        if tracking.has_failed and self._scope.is_quick:
            remedy = f"{tracking.remedy} A job trains without it, and catches up."
            tracking = replace(tracking, status="warning", remedy=remedy)
        yield tracking

    def _collectives(self) -> Iterator[Finding]:
        if reason := self._lacks("workers"):
            yield Finding("collectives", reason, "skipped")
            return
        self._launcher.terminal.progress("checking the collectives", is_minor=True)
        started = time.perf_counter()
        from swag_dist.service.doctor.collectives import check_collectives
        from swag_dist.service.ray.ranks import on_ranks

        self._starting += time.perf_counter() - started
        run = partial(on_ranks, needs=self._needs, timeout=_COLLECTIVE_SECONDS)
        try:
            yield from check_collectives(run, self._cuda, self._machines)
        except SwagError as error:
            yield Finding("collectives", str(error), "FAILED")

    def _on_these_workers(self) -> Config:
        return change(
            self._config, {"scaling.workers": self._needs.most, "scaling.min_workers": None}
        )

    def _tiny_job(self) -> Iterator[Finding]:
        if reason := self._lacks("workers", "storage", "collectives"):
            yield Finding("tiny job", reason, "skipped")
            return
        from swag_dist.service.doctor.tiny_job import check_tiny_job

        self._launcher.terminal.progress("running a tiny job", is_minor=True)
        yield check_tiny_job(self.scratch, self._on_these_workers().scaling, self._needs)

    def _rehearsal(self) -> Iterator[Finding]:
        if reason := self._lacks("workers", "storage", "collectives"):
            yield Finding("your job", reason, "skipped")
            return
        from swag_dist.service.doctor.estimate import estimate_job
        from swag_dist.service.doctor.storage import check_data
        from swag_dist.service.jobs.start import for_its_data
        from swag_dist.service.jobs.train import prepare

        try:
            config = for_its_data(change(self._on_these_workers(), {"sweep": None}))
            plan = prepare(config, self._launcher)
            if failures := check_data(plan.needed_files(), self._cuda):
                yield from failures
                return
            if self._launcher.check(plan) is None:  # on a cluster
                with self._launcher.room() as (cuda, room):
                    self._launcher.check_memory(plan, cuda, room)
            self._launcher.check_callbacks()
            self._launcher.terminal.progress("rehearsing your job", is_minor=True)
            yield from estimate_job(
                plan, RunFolder(self.scratch / "rehearsal"), self._needs, self._starting
            )
        except SwagError as error:
            yield Finding("your job", str(error), "FAILED")


def _with_all_workers(config: Config) -> Config:
    """A worker for each GPU. Without any, one for each node, and two if they fit, so that there are sums to check."""
    from swag_dist.service.ray.capacity import Needs, alive_nodes, gpu_count

    needs = Needs.of(config, cuda=False)
    on_cpus = max(
        sum(map(bool, map(needs.places_on, alive_nodes()))), min(2, needs.capacity() or 2)
    )
    return change(
        config, {"scaling.workers": (config.scaling.device != "cpu" and gpu_count()) or on_cpus}
    )


def _show(findings: Iterable[Finding], terminal: Terminal) -> int:
    """Print the findings, and return how many have failed."""
    styles, failures = {"FAILED": "red", "warning": "yellow"}, 0
    for finding in findings:
        text = "\n".join(filter(None, [finding.text, finding.remedy]))
        terminal.labelled(
            f"{finding.status:9}{finding.check:15}", text, styles.get(finding.status, "")
        )
        failures += finding.has_failed
    return failures


def examine(config: Config, scope: Scope, terminal: Terminal, verbose: bool) -> bool:
    """Check this machine, or the cluster that the config or the environment names. Return whether all is well."""
    address = cluster_address(config.scaling.address)
    Launcher(config, terminal, verbose=verbose)  # which refuses impossible workers at once
    terminal.progress("joining the cluster" if address else "starting Ray", is_minor=True)
    with connected(address, cpu_count(), verbose):
        config = _with_all_workers(config) if scope.all_workers else config
        examination = Examination(Launcher(config, terminal, verbose=verbose), scope)
        try:
            failures = _show(examination.findings(), terminal)
        finally:
            with suppress(SwagError):
                examination.scratch.delete()
    terminal.end_progress()
    terminal.say(
        f"{failures} check{'s' * (failures > 1)} failed." if failures else "No check failed."
    )
    return not failures
