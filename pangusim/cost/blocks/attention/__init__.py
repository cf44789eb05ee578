"""The operators of each attention type. `spec.attention_types` names the function that lists them."""
