"""A run of random writes and faults, chosen by a seed."""

from itertools import pairwise

from lab.simulation.fakes import Disk, InvariantViolation
from lab.simulation.peers import SimulatedEdge
from lab.simulation.world import KINDS, Simulation
from proto.capabilities import ALL_CAPABILITIES, CURRENT_TERMS, NO_CAPABILITIES, Terms
from proto.items import Key
from proto.limits import METERED_HEARTBEAT_SECONDS

_CONVERGE_SECONDS = 150  # the longest wait between hellos, a silent session, and a slow link's backlog
_OFFERS = (CURRENT_TERMS, CURRENT_TERMS, Terms(ALL_CAPABILITIES, METERED_HEARTBEAT_SECONDS), Terms())


def simulate(seed: int, edge_type: type[SimulatedEdge] = SimulatedEdge) -> Simulation:
    """Raises Violation, which names the seed."""
    world = Simulation(seed, edge_type)
    try:
        _inject_writes_and_faults(world)
        world.up.clear_faults()
        world.down.clear_faults()
        world.load(world.desired.frozen)
        # If the announcement of a cloud's restart was lost, a metered edge finds out at its next heartbeat.
        is_metered = world.edge.dialer.offer.heartbeat_seconds == METERED_HEARTBEAT_SECONDS
        world.converge(_CONVERGE_SECONDS + is_metered * METERED_HEARTBEAT_SECONDS)
    except Exception as error:
        raise InvariantViolation(f"seed {seed}, at {world.now:.2f} s: {error!r}") from error
    return world


def run_seeds(seeds: range) -> int:
    failed = 0
    for seed in seeds:
        try:
            simulate(seed)
        except InvariantViolation as violation:
            failed += 1
            print(violation, flush=True)
    print(f"{len(seeds) - failed} passed, {failed} failed")
    return int(failed > 0)


def _inject_writes_and_faults(world: Simulation) -> None:
    rng = world.rng
    for pipe in (world.up, world.down):
        pipe.loss, pipe.repeat, pipe.reorder, pipe.alter = (rng.choice((0, 0.05, 0.3)) for _ in range(4))
        pipe.delay_seconds = rng.choice((0.001, 0.05, 0.3))
        pipe.bytes_per_second = rng.choice((8e3, 1e6, 1e9))
    names = rng.choice((3, 12, 150))
    keys = [Key(rng.choice(KINDS), rng.choice("ab"), f"n{number}") for number in range(names)]
    world.needs = {key: need for need, key in pairwise(keys) if key.kind == KINDS[2] != need.kind}
    _choose_versions(world)
    world.restart_edge()
    world.restart_cloud()
    for key in keys[: rng.randint(0, names)]:
        world.write(key)
    backup, snapshot = Disk(), dict(world.objects)
    for _ in range(rng.randint(5, 60)):
        key, roll = rng.choice(keys), rng.random()
        if roll < 0.05 and names < 100:
            world.rewrite(key, 70_000)
        elif roll < 0.5:
            world.write(key, rng.choice((40, 40, 40, 3000, 70_000)) if names < 100 else 40)
        elif roll < 0.62:
            world.delete(key)
        elif roll < 0.72:
            world.write(key, recreate=True)
        elif roll < 0.78:
            world.restart_edge()
        elif roll < 0.81:
            world.restart_edge(Disk())
        elif roll < 0.84:
            backup, snapshot = world.edge.disk.copy(), dict(world.objects)
        elif roll < 0.87:
            world.restart_edge(backup.copy())
        elif roll < 0.89:  # the cluster is restored from its backup
            for gone in [key for key in world.objects if key not in snapshot]:
                world.delete(gone)
            for item in snapshot.values():
                world.restore(item)
        elif roll < 0.94:
            world.restart_cloud(frozenset(kind for kind in KINDS if rng.random() < 0.3))
        elif roll < 0.96:
            world.load(world.desired.frozen)
        elif roll < 0.98:
            pipe = rng.choice((world.up, world.down))
            pipe.cut = not pipe.cut
        else:
            world.reconnect()
        _use_the_session(world)
        _choose_versions(world)
        world.run(rng.choice((0, 0.01, 0.3, 2, 2, 30)) * rng.random())


def _choose_versions(world: Simulation) -> None:
    """Either end may be upgraded, or be replaced by a released one, when it next restarts."""
    world.edge_offer = world.rng.choice(_OFFERS)
    world.cloud_capabilities = NO_CAPABILITIES if world.rng.random() < 0.2 else ALL_CAPABILITIES


def _use_the_session(world: Simulation) -> None:
    rng = world.rng
    streams, roll = rng.choice((world.cloud.streams, world.edge.streams)), rng.random()
    if roll < 0.1:
        streams.open_echo(rng.choice((0, 10, 3000, 50_000)), world.now, interactive=rng.random() < 0.5)
    elif roll < 0.15:
        world.cloud.streams.open_log(rng.choice((0, 10, 50_000)), world.now)
    elif roll < 0.2:
        streams.reset_one()
    elif roll < 0.35:
        world.edge.set_status(f"pod-{rng.randrange(5)}", rng.randbytes(rng.choice((50, 3000))))
