"""What a rollout's probes cost, over a real session and on a simulated clock."""

from lab.simulation.replica import NODE, SimulatedReplica


def frames_to_a_silent_node(gap_seconds):
    with SimulatedReplica() as replica:
        replica.connect()
        replica.run_for(3)
        frames, replica.session = [], None
        replica.parts.transport.deliver = frames.append
        for _ in range(int(30 / gap_seconds)):
            replica.call(lambda: replica.parts.hub.probe(NODE))
            replica.run_for(gap_seconds)
        return len(frames)


def test_asking_a_silent_node_again_and_again_costs_no_more_than_asking_once():
    assert frames_to_a_silent_node(0.25) == frames_to_a_silent_node(30) > 0
