"""GIPCOL (Xu, Kordjamshidi and Chai, WACV 2024): soft prompts for attribute–object pairs, from a graph."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from wigseg.selection.clip import Clip

PREFIX = "a photo of"


def build_adjacency_matrix(pairs: Tensor, attribute_count: int, object_count: int) -> Tensor:
    """The normalized adjacency D^-½ (A + I) D^-½, sparse, over the attributes, then objects, then pairs.

    Args:
        pairs: (P, 2): each pair's attribute and object, by index.
    """
    nodes = torch.arange(attribute_count + object_count + len(pairs), device=pairs.device)
    attributes, objects = pairs[:, 0], attribute_count + pairs[:, 1]
    compositions = nodes[attribute_count + object_count :]
    edges = torch.stack(
        [torch.cat([compositions, compositions, attributes]), torch.cat([attributes, objects, objects])]
    )
    edges = torch.cat([edges, edges.flip(0), nodes.expand(2, -1)], dim=1)
    weights = edges[0].bincount()[edges].prod(0).rsqrt()
    return torch.sparse_coo_tensor(edges, weights, (len(nodes),) * 2, check_invariants=True).coalesce()


class Gipcol(nn.Module):
    """From pairs (n, 2) of indices to their unit vectors (n, D) in CLIP's space. CLIP stays frozen.

    Args:
        pairs: (P, 2): the pairs in the graph. Any other combination can be encoded too.
        graph_layers: With 0, only the prefix is trained.
    """

    nodes: Tensor
    adjacency: Tensor

    def __init__(
        self,
        clip: Clip,
        attributes: Sequence[str],
        objects: Sequence[str],
        pairs: Tensor,
        graph_layers: int = 2,
    ) -> None:
        super().__init__()
        self.clip, self.object_offset = clip, len(attributes)
        word_nodes = torch.stack(
            [clip.embed_tokens(word).mean(0) for word in (*attributes, *objects)]
        )  # (A + O, C)
        pair_nodes = (word_nodes[pairs[:, 0]] + word_nodes[self.object_offset + pairs[:, 1]]) / 2
        self.register_buffer("nodes", torch.cat([word_nodes, pair_nodes]))
        self.register_buffer("adjacency", build_adjacency_matrix(pairs, len(attributes), len(objects)))
        self.prefix = nn.Parameter(clip.embed_tokens(PREFIX).clone())  # (3, C)
        channel_count = word_nodes.shape[1]
        layers = [nn.Linear(channel_count, channel_count, bias=False) for _ in range(graph_layers)]
        if layers:  # Training starts from CLIP's token embeddings.
            nn.init.zeros_(layers[-1].weight)
        self.layers = nn.ModuleList(layers)
        self.to(word_nodes.device)

    def _compute_node_features(self) -> Tensor:
        """The graph convolutions are residual, so that a node stays distinct from its neighbors."""
        update = self.nodes
        for index, layer in enumerate(self.layers):
            update = self.adjacency @ layer(update.relu() if index else update)
        return self.nodes + update if self.layers else self.nodes

    def forward(self, pairs: Tensor) -> Tensor:
        node_indices = pairs + pairs.new_tensor([0, self.object_offset])
        word_nodes = self._compute_node_features()[node_indices]  # (n, 2, C)
        return self.clip.encode_tokens(torch.cat([self.prefix.expand(len(pairs), -1, -1), word_nodes], dim=1))
