"""Turns a table's rows into requests, and their answers into new columns.

`inferenceflow run`, `inferenceflow.map` and the console share it, so it needs neither Django nor
the OpenAI SDK. `formats.open_table` reads a file, a `Task` says what to ask of each row, and a
`TableBatch` writes the requests and, later, the table with its answers.
"""
