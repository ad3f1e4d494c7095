"""The nodes that Ray's autoscaler starts in the tests."""

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

from waypost.runtime.ray_connection import without_agents


class Provider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *arguments):
        # A node that runs no driver needs no dashboard agent, which is most of its cost.
        with self.lock, without_agents(["dashboard"]):
            super().create_node_with_resources_and_labels(*arguments)
