"""This project's own checkpoint format, which `save_model` writes by default."""
