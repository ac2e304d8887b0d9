import pytest

from tests.branches.world import World


@pytest.fixture
def world(tmp_path):
    """Production has run once, and the branch has another `clean`, which it has not run."""
    world = World(tmp_path)
    world.deliver()
    world.production.run()
    world.branch.code["clean"] = "2"
    return world
