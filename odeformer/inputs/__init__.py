"""Reading images, text and tables. Nothing here knows a model."""
