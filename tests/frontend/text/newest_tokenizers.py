"""Given FILE and NEW_FILE, saves a tokenizer again, and prints the ids and the decoding of each text on stdin."""

import json
import sys

from tokenizers import Tokenizer

Tokenizer.from_file(sys.argv[1]).save(sys.argv[2])
compiled = Tokenizer.from_file(sys.argv[2]).compile()
encoded = [compiled.encode(text).ids for text in json.load(sys.stdin)]
json.dump([(ids, compiled.decode(ids)) for ids in encoded], sys.stdout)
