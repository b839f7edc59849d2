authors:
  inferenceflow:
    name: InferenceFlow
    description: The project
    avatar: assets/logo.svg
