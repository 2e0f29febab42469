"""Batch inference that meets a record without its text, after it has appended the earlier answers.

Run: torchrun --nproc-per-node=1 malformed_record.py
Error: KeyError: 'text'
"""

records = [{"id": i, "text": "word " * i} for i in range(12)] + [{"id": 12}]
with open("answers.tsv", "a") as answers:
    for record in records:
        answers.write(f"{record['id']}\t{len(record['text'].split())}\n")
