"""VL-BERT's pretraining and fine-tuning."""
