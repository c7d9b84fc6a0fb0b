"""GGUF, llama.cpp's format. A file is presented as the Hugging Face checkpoint it came from."""
