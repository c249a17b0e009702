"""Fine-tune MiniLM on 2 workers to tell which of Python's packages a docstring is from.

It needs `pip install torch transformers`, and downloads the model's 90 MB once.
"""

import ast
import sysconfig
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer

import stampflow as sf

NAME = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ["asyncio", "email", "logging", "xml"]


def read_docstrings(package):
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                yield text


if __name__ == "__main__":
    labels = {text: i for i, package in enumerate(PACKAGES) for text in read_docstrings(package)}
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokens = tokenizer(list(labels), max_length=32, truncation=True)["input_ids"]
    table = {"tokens": tokens, "package": list(labels.values())}

    module = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(PACKAGES))
    optimizer = sf.nets.AdamW(sf.nets.Cosine(2e-4, warmup_steps=8))
    net = sf.Network.from_torch(
        module, ["tokens", "tokens:mask"], epochs=2, batch_size=32, optimizer=optimizer
    )
    with sf.Cluster(workers=2) as cluster:
        model = sf.train(table, "package", net, valid_fraction=0.2, cluster=cluster)
    print(model.metrics)

    model.to_torch(module).save_pretrained("docstring-classifier")
    tokenizer.save_pretrained("docstring-classifier")
