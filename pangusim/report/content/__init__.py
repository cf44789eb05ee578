"""What reports say: the document model, chart descriptions, and shared sections and sentences."""
