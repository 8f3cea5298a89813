"""TFLite's flatbuffers and its operators."""
