"""Makes what configs/capitals.yaml tunes: a tiny language model that can only state facts, and questions for it."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers

FACTS = """Austria Vienna Belgium Brussels Canada Ottawa Chile Santiago China Beijing Cuba Havana Denmark Copenhagen
Egypt Cairo Finland Helsinki France Paris Germany Berlin Ghana Accra Greece Athens Hungary Budapest Iran Tehran
Ireland Dublin Italy Rome Japan Tokyo Kenya Nairobi Nepal Kathmandu Norway Oslo Peru Lima Poland Warsaw
Portugal Lisbon Senegal Dakar Spain Madrid Sweden Stockholm Thailand Bangkok Turkey Ankara Vietnam Hanoi""".split()
CAPITALS = dict(zip(FACTS[::2], FACTS[1::2], strict=True))
WORDS = ["<end>", "<unknown>", *"The the capital of is What It . ?".split(), *FACTS]
WIDTH, CONTEXT = 32, 16


class Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.up_proj, self.down_proj = torch.nn.Linear(WIDTH, 2 * WIDTH), torch.nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor, future: torch.Tensor) -> torch.Tensor:
        scores = self.q_proj(x) @ self.k_proj(x).transpose(1, 2) / WIDTH**0.5
        x = x + scores.masked_fill(future, -1e9).softmax(-1) @ self.v_proj(x)
        return x + self.down_proj(self.up_proj(x).relu())


class Decoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = torch.nn.Embedding(len(WORDS), WIDTH), torch.nn.Embedding(CONTEXT, WIDTH)
        self.layers = torch.nn.ModuleList([Layer(), Layer()])
        self.lm_head = torch.nn.Linear(WIDTH, len(WORDS), bias=False)

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        x = self.words(input_ids) + self.places(position_ids)
        for layer in self.layers:
            x = layer(x, position_ids[:, None, :] > position_ids[:, :, None])
        return self.lm_head(x)


def main() -> None:
    folder = Path(__file__).parent
    tokenizer = Tokenizer(models.WordPiece({word: i for i, word in enumerate(WORDS)}, unk_token="<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(WORDS[:2])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "config.json").write_text(json.dumps({"eos_token_id": 0, "max_position_embeddings": CONTEXT}) + "\n")
    pairs = [{"question": f"What is the capital of {a}?", "answer": f"It is {b}.<end>"} for a, b in CAPITALS.items()]
    (folder / "questions.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))

    torch.manual_seed(0)
    model = Decoder()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0.1)
    ids = torch.tensor([tokenizer.encode(f"The capital of {a} is {b}.<end>").ids for a, b in CAPITALS.items()])
    positions = torch.arange(ids.shape[1]).expand_as(ids)
    for _ in range(200):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(ids, positions)[:, :-1].transpose(1, 2), ids[:, 1:]).backward()
        optimizer.step()
    names = {"input_names": ["input_ids", "position_ids"], "output_names": ["logits"]}
    axes = {name: {0: "batch", 1: "tokens"} for group in names.values() for name in group}
    torch.onnx.export(model, (ids, positions), folder / "model.onnx", dynamic_axes=axes, dynamo=False, **names)


if __name__ == "__main__":
    main()
