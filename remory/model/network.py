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
    """Slots attend to a block and to the summary, and each slot becomes one soft token."""

    output_embedding_rms: Tensor

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.fc = nn.Linear(len(config.taps) * config.width, config.width, bias=False)
        self.hidden_norm = Norm(config.width)
        self.mask_embedding = nn.Parameter(torch.zeros(1, 1, config.width))
        self.depth_embedding = (
            nn.Embedding(config.max_depth, config.width) if config.max_depth else None
        )
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_layers))
        num_summary_layers = config.num_layers - 1 if config.reads_summary else 0
        self.summary_attention = nn.ModuleList(
            SummaryAttention(config) for _ in range(num_summary_layers)
        )
        self.norm = Norm(config.width)
        self.picker = (
            Picker(config.picker, self.fc.in_features, config.width) if config.picker else None
        )
        self.register_buffer("output_embedding_rms", torch.ones(()))

    def project(self, features_NF: Tensor) -> Tensor:
        """Turn features into source rows.

        It works row by row, so it can run on each chunk as the actor yields it. With a picker, each
        row of features ends in the actor's input embedding, and each source row is wider than D.
        """
        features_NF = features_NF.to(self.mask_embedding)
        taps_NF, embeddings_ND = features_NF.tensor_split([self.fc.in_features], dim=-1)
        source_ND: Tensor = self.hidden_norm(self.fc(taps_NF))
        if not self.picker:
            return source_ND
        return torch.cat([source_ND, embeddings_ND, self.picker.fc(taps_NF)], dim=-1)

    def read_summary(self, summary_ND: Tensor) -> list[KeysValues]:
        """Return the summary's keys and values for each layer. A compaction's nodes share them."""
        summary_ND = summary_ND.to(self.mask_embedding)
        attentions = cast(Sequence[SummaryAttention], self.summary_attention)
        return [attention.read(summary_ND) for attention in attentions]

    def forward(
        self,
        blocks: Sequence[Tensor],
        allocated_rows: int,
        summary: Sequence[KeysValues],
        input_depths: Sequence[int] | None,
    ) -> Tensor:
        """Return soft tokens [B, M, D] for projected blocks of up to `allocated_rows` rows each.

        M depends on `allocated_rows` alone. Depths past the embedding's last row use that row.
        Stage I of training passes neither a summary nor depths.
        """
        sources = [block[:, : self.config.width] for block in blocks]
        source_BND = pad_sequence(sources, batch_first=True)
        num_rows = source_BND.shape[1]
        centres = self._centres(num_rows, allocated_rows, source_BND.device)
        num_slots = len(centres) - num_rows
        rotation = Rotation.at((centres + 0.5).floor(), self.config, source_BND.dtype)
        visible = self._visibility(centres, [len(block) for block in blocks], allocated_rows)

        slots_BMD = self._first_slots(input_depths).expand(len(blocks), num_slots, -1)
        anchors_BMD = None
        if self.picker:
            picked = [self.picker(block, num_slots, allocated_rows) for block in blocks]
            starts, anchors = zip(*picked, strict=True)
            slots_BMD = slots_BMD + torch.stack(starts)
            anchors_BMD = torch.stack(anchors)

        for index, layer in enumerate(cast(Sequence[Layer], self.layers)):
            if index < self.config.num_layers - 1:
                slots_BMD = slots_BMD + layer.attend(slots_BMD, source_BND, rotation, visible)
            else:
                # In the last layer the slots see only each other.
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
        last_row = self.depth_embedding.num_embeddings - 1
        embedded: Tensor = self.depth_embedding(depths_B1.clamp(max=last_row))
        return self.mask_embedding + embedded

    def _centres(self, num_rows: int, allocated_rows: int, device: torch.device) -> Tensor:
        """Return where the source rows, then the slots, lie along the block."""
        ratio = self.config.ratio
        starts_M = torch.arange(math.ceil(allocated_rows / ratio), device=device) * ratio
        ends_M = (starts_M + ratio - 1).clamp(max=allocated_rows - 1)
        row_centres_N = torch.arange(num_rows, device=device).float()
        slot_centres_M = (starts_M + ends_M).float() / 2
        return torch.cat([row_centres_N, slot_centres_M])

    def _visibility(
        self, centres: Tensor, lengths: list[int], allocated_rows: int
    ) -> Tensor | None:
        """Return a mask of the rows and slots that each slot sees.

        If every slot sees them all, return None, which lets attention use its fused kernel.
        """
        num_rows = max(lengths)
        reach = self.config.local_window / 2
        if min(lengths) == num_rows and allocated_rows <= reach:
            return None
        is_near = (centres[num_rows:, None] - centres).abs() < reach
        columns = torch.arange(len(centres), device=centres.device)
        is_source_row = columns < torch.tensor(lengths, device=centres.device)[:, None]
        is_slot = columns >= num_rows
        is_not_padding = is_source_row | is_slot
        return is_near & is_not_padding[:, None, None]
