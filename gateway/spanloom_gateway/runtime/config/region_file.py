"""Decides whether the region file that a gateway starts with takes effect. It is read only at start-up."""

import asyncio
import logging

from msgspec import Struct

from spanloom_gateway.core.commands import OPERATOR, Configure, Finalise, RefusedError
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_gateway.core.decide.handlers.region import configure
from spanloom_gateway.fold.fold import Fold
from spanloom_gateway.runtime.leader.election import Leadership
from spanloom_gateway.runtime.leader.peers import Peers
from spanloom_gateway.runtime.log.connection import RETRY_AFTER_S
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.process.errors import ConfigRefusedError, UnavailableError
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.decisions import Decision
from spanloom_schemas.log.packing import FORMAT_VERSION
from spanloom_schemas.spec.region import RegionConfig
from spanloom_schemas.spec.region_merge import merge_edits

_logger = logging.getLogger(__name__)


class RegionFile(Struct, frozen=True):
    config: RegionConfig
    written_s: float
    # True under `spanloom up`, which saves applied changes to the file, and upgrades all processes at once.
    is_local: bool

    def first_decisions(self, fold: Fold, now_s: float) -> list[Decision]:
        """Returns the decisions that apply this file, for a gateway that found no leader."""
        finalising = decide(fold.state, Finalise(OPERATOR, FORMAT_VERSION), now_s) if self.is_local else []
        if not self._takes_effect(fold):
            return finalising
        command = self._command(fold)
        try:
            if finalising:  # so the file may hold keys that `decide` would still refuse
                return finalising + configure(fold.state, command, now_s)
            return decide(fold.state, command, now_s)
        except RefusedError as error:
            raise self._refused(error) from None

    def _takes_effect(self, fold: Fold) -> bool:
        """A file that is unchanged since the last start does not undo what has been applied since."""
        is_edited = self.config != fold.started_config
        if self.config == fold.state.config and not is_edited:
            return False
        if not (is_edited or self.is_local):
            _logger.info("the region file is unchanged, so what `spanloom apply` has changed is kept")
            return False
        return True

    async def apply_if_newest(self, log: Log, peers: Peers, leadership: Leadership) -> None:
        """Applies a changed file through the leader, if it is newer than every other gateway's."""
        if self.config == log.fold.started_config:
            return
        await peers.wait_until_all_heard()
        if any(peer.file_written_s >= self.written_s for peer in peers.others()):
            _logger.warning(
                "the region file differs from another gateway's, and is no newer, so it is ignored; "
                "`spanloom apply` puts it in force"
            )
            return
        while True:
            try:
                await leadership.execute(self._command(log.fold))
                return
            except UnavailableError:
                await asyncio.sleep(RETRY_AFTER_S)
            except RefusedError as error:
                raise self._refused(error) from None

    def _command(self, fold: Fold) -> Configure:
        """Makes only the file's edits, so that what was applied stays. `spanloom up` merges by itself."""
        if self.is_local or fold.started_config is None:
            return Configure(OPERATOR, self.config)
        try:
            merged = merge_edits(fold.started_config, self.config, fold.state.config)
        except InputError as error:
            raise self._refused(error) from None
        return Configure(OPERATOR, merged, file=None if merged == self.config else self.config)

    def _refused(self, error: RefusedError | InputError) -> ConfigRefusedError:
        return ConfigRefusedError(f"region {self.config.name} cannot take this configuration: {error}")
