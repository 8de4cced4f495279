"""The blocks and their fields, `ODETransformer` and `Loop`, and their files, in plain torch."""
