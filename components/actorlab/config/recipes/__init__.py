"""The recipes: complete `params.yaml` files from which a workspace starts."""
