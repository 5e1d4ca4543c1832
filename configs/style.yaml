# A style in place of a subject. It is sampled and scored on things that your pictures need not show.
# Stack it on a recipe, with a caption for each picture: --config flux-lora --config style --data.trigger "sks style"
samples:
  prompts:
    - "{subject}, a lighthouse on a cliff"
    - "{subject}, a portrait of an old woman"
validation:
  prompts:
    - "{subject}, a bowl of fruit on a table"
    - "{subject}, a busy street in the rain"
    - "{subject}, a fox in a forest"
    - "{subject}, a portrait of a young man"
