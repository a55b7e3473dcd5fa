"""The shipped examples show what the documentation says that they show."""

from collections import Counter
from pathlib import Path

import pytest

from spanloom.files.region import EXAMPLE_REGION, load_region
from spanloom.files.scenario import load_scenario
from spanloom_schemas.parsing.documents import load_document
from spanloom_schemas.spec.job import JobSpec

EXAMPLES = Path(__file__).parents[4] / "deploy/examples"


def halls():
    """Each hall's GPUs, by model."""
    for hardware in load_region(EXAMPLE_REGION).hardware.values():
        gpus = Counter()
        for group in hardware.inventory.groups:
            profile = hardware.inventory.profiles[group.profile]
            gpus[profile.model] += profile.wiring.gpus * len(group.names)
        yield gpus


def test_the_example_region_has_the_gpus_that_it_claims():
    assert list(halls()) == [
        {"H100": 4096, "B200": 16},
        {"H100": 3072, "B200": 16},
        {"MI300X": 2048, "H100": 1024, "L40S": 256},
    ]


@pytest.mark.parametrize("name", ["mega", "hello"])
def test_an_example_job_is_too_large_for_one_hall_and_fits_two(name):
    job = load_document(EXAMPLES / f"{name}.yaml", JobSpec)
    (model,) = job.accelerator.models
    most, second, _ = sorted((hall[model] for hall in halls()), reverse=True)
    assert most < job.gpus <= most + second


def test_the_example_scenario_loads():
    assert load_scenario(EXAMPLES / "scenario.yaml").events[0].cluster == "hall-b"
