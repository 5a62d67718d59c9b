"""Networks that turn clips into feature maps. `build` lists the kinds, and says how to add one."""
