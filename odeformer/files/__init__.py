"""Reading tables, text and pictures, and writing safely. Nothing here knows a model."""
