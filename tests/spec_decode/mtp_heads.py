"""MTP heads made of transformers' layers, and saved into a checkpoint under the published names."""

import copy

import torch
from torch import nn
from torch.nn import functional

from minivllm.layers.moe import unstack
from tests.loading.test_loading import edit_weights


class Head(nn.Module):
    def __init__(self, folder):
        from transformers import AutoModelForCausalLM

        super().__init__()
        torch.manual_seed(0)
        target = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
        vars(self).update(target=target, folder=folder)
        self.is_appended = not target.config.model_type.startswith("qwen")
        width, body = target.config.hidden_size, target.model
        self.fc = nn.Linear(2 * width, width, bias=False)
        layer = [layer for layer in body.layers if hasattr(layer, "self_attn")][-1]
        self.layers = nn.ModuleList([copy.deepcopy(layer)])
        for name in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
            setattr(self, name, copy.deepcopy(body.norm))
            getattr(self, name).weight.normal_(self.is_appended, 0.2)  # Qwen's are added to 1
        self.requires_grad_()

    def forward(self, states, next_tokens):
        """The next states, from which the target's LM head gives logits."""
        body = self.target.model
        tokens = self.pre_fc_norm_embedding(body.embed_tokens(next_tokens))
        x = self.fc(torch.cat([tokens, self.pre_fc_norm_hidden(states)], -1))
        positions = torch.arange(x.shape[1]).expand(len(x), -1)
        is_mrope = self.target.config.model_type.startswith("qwen3_5")
        angles = body.rotary_emb(x, positions.expand(3, -1, -1) if is_mrope else positions)
        return self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=None))

    def hidden(self, tokens):
        return self.target.model(tokens, use_cache=False).last_hidden_state

    @torch.no_grad()
    def draft_logits(self, tokens, depth):
        """For the token after `tokens`, of which the last `depth` are drafts."""
        tokens = torch.tensor([tokens])
        states = self.hidden(tokens[:, : tokens.shape[1] - depth - 1])
        for _ in range(depth + 1):
            last = self(states, tokens[:, 1 : states.shape[1] + 1])[:, -1:]
            states = torch.cat([states, last], dim=1)
        return self.target.lm_head(last)[0, 0]

    def train_briefly(self, steps=120):
        """To imitate the target on random tokens."""
        tokens = torch.randint(self.target.config.vocab_size, (256, 32))
        hidden = self.hidden(tokens)
        wanted = self.target.lm_head(hidden).softmax(-1)
        optimizer = torch.optim.Adam(self.parameters(), 1e-2)
        for _ in range(steps):
            rows = torch.randint(len(tokens), (16,))
            logits = self.target.lm_head(self(hidden[rows, :-1], tokens[rows, 1:]))
            functional.cross_entropy(logits.mT, wanted[rows, 1:].mT).backward()
            optimizer.step()
            optimizer.zero_grad()
        return self

    def save(self):
        tensors = {
            f"mtp.{name}": tensor[part or ...].clone()
            for whole, tensor in self.state_dict().items()
            for name, _, part in unstack(whole, tensor.shape)
        }
        if self.is_appended:
            tensors = self._as_one_more_layer(tensors)
        edit_weights(self.folder, lambda weights: weights.update(tensors))
        return self

    def _as_one_more_layer(self, tensors):
        """As DeepSeek-V3 and GLM publish it, with copies of the embedding and the LM head."""
        names = {"layers.0.": "", "fc.": "eh_proj.", "norm.": "shared_head.norm."}
        names |= {"pre_fc_norm_embedding.": "enorm.", "pre_fc_norm_hidden.": "hnorm."}
        renamed = {
            name.replace(f"mtp.{old}", new): tensor
            for name, tensor in tensors.items()
            for old, new in names.items()
            if name.startswith(f"mtp.{old}")
        }
        renamed["embed_tokens.weight"] = self.target.model.embed_tokens.weight.clone()
        renamed["shared_head.head.weight"] = self.target.lm_head.weight.clone()
        index = self.target.config.num_hidden_layers
        return {f"model.layers.{index}.{name}": tensor for name, tensor in renamed.items()}
