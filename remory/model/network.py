"""The REMORY memory network: a block of the actor's features in, soft tokens out.

Shapes: B blocks, N source rows, M slots, D width, F taps times width.
"""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from remory.model.config import NetworkConfig
from remory.model.layers import KeysValues, Layer, Norm, Rotation, SummaryAttention
from remory.model.picker import Picker


class MemoryNetwork(nn.Module):
    output_embedding_rms: Tensor

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.fc = nn.Linear(len(config.taps) * config.width, config.width, bias=False)
        self.hidden_norm = Norm(config.width)
        self.mask_embedding = nn.Parameter(torch.zeros(1, 1, config.width))
        self.depth_embedding = nn.Embedding(config.max_depth, config.width) if config.max_depth else None
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_layers))
        self.summary_attention = nn.ModuleList(
            SummaryAttention(config) for _ in range(config.num_layers - 1 if config.reads_summary else 0)
        )
        self.norm = Norm(config.width)
        self.picker = Picker(config.picker, self.fc.in_features, config.width) if config.picker else None
        self.register_buffer("output_embedding_rms", torch.ones(()))

    def project(self, features_NF: Tensor) -> Tensor:
        """Source rows from features. Row by row, so it can run on each chunk as the actor yields it.

        With a picker, each row of features ends in the actor's input embedding, and each source row is wider than D.
        """
        features_NF = features_NF.to(self.mask_embedding)
        taps_NF, embeddings_ND = features_NF.tensor_split([self.fc.in_features], dim=-1)
        source_ND: Tensor = self.hidden_norm(self.fc(taps_NF))
        return torch.cat([source_ND, embeddings_ND, self.picker.fc(taps_NF)], dim=-1) if self.picker else source_ND

    def read_summary(self, summary_ND: Tensor) -> list[KeysValues]:
        """The summary's keys and values for each layer, shared by every node of a compaction."""
        summary_ND = summary_ND.to(self.mask_embedding)
        return [cast(SummaryAttention, module).read(summary_ND) for module in self.summary_attention]

    def forward(
        self,
        blocks: Sequence[Tensor],
        allocated_rows: int,
        summary: Sequence[KeysValues],
        input_depths: Sequence[int] | None,
    ) -> Tensor:
        """Soft tokens [B, M, D] for projected blocks of up to `allocated_rows` rows each.

        M depends on `allocated_rows` alone. Depths past the embedding's last row use that row.
        Stage I of training passes neither a summary nor depths.
        """
        source_BND = pad_sequence([block[:, : self.config.width] for block in blocks], batch_first=True)
        centres = self._centres(source_BND.shape[1], allocated_rows, source_BND.device)
        num_slots = len(centres) - source_BND.shape[1]
        rotation = Rotation.at((centres + 0.5).floor(), self.config, source_BND.dtype)
        visible = self._visibility(centres, [len(block) for block in blocks], allocated_rows)

        slots_BMD = self._first_slots(input_depths).expand(len(blocks), num_slots, -1)
        anchors_BMD = None
        if self.picker:
            starts, anchors = zip(*(self.picker(block, num_slots, allocated_rows) for block in blocks), strict=True)
            slots_BMD, anchors_BMD = slots_BMD + torch.stack(starts), torch.stack(anchors)
        for index, layer in enumerate(cast(Sequence[Layer], self.layers)):
            if index < self.config.num_layers - 1:
                slots_BMD = slots_BMD + layer.attend(slots_BMD, source_BND, rotation, visible)
            else:
                slots_BMD = slots_BMD + layer.attend(slots_BMD, None, rotation, None)
            if index < len(summary):
                slots_BMD = slots_BMD + self.summary_attention[index](slots_BMD, summary[index])
            slots_BMD = slots_BMD + layer.feed_forward(slots_BMD)
        soft_tokens: Tensor = self.output_embedding_rms * self.norm(slots_BMD)
        return soft_tokens if anchors_BMD is None else anchors_BMD + soft_tokens

    def _first_slots(self, input_depths: Sequence[int] | None) -> Tensor:
        if self.depth_embedding is None or input_depths is None:
            return self.mask_embedding
        depths_B1 = torch.tensor(input_depths, device=self.mask_embedding.device)[:, None]
        embedded: Tensor = self.depth_embedding(depths_B1.clamp(max=self.depth_embedding.num_embeddings - 1))
        return self.mask_embedding + embedded

    def _centres(self, num_rows: int, allocated_rows: int, device: torch.device) -> Tensor:
        """Where the source rows, then the slots, lie along the block."""
        ratio = self.config.ratio
        starts_M = torch.arange(math.ceil(allocated_rows / ratio), device=device) * ratio
        ends_M = (starts_M + ratio - 1).clamp(max=allocated_rows - 1)
        return torch.cat([torch.arange(num_rows, device=device).float(), (starts_M + ends_M).float() / 2])

    def _visibility(self, centres: Tensor, lengths: list[int], allocated_rows: int) -> Tensor | None:
        """Which rows each slot sees, or None for all of them, which lets attention use its fused kernel."""
        num_rows, reach = max(lengths), self.config.local_window / 2
        if min(lengths) == num_rows and allocated_rows <= reach:
            return None
        near = (centres[num_rows:, None] - centres).abs() < reach
        column = torch.arange(len(centres), device=centres.device)
        exists = (column < torch.tensor(lengths, device=centres.device)[:, None]) | (column >= num_rows)
        return near & exists[:, None, None]
