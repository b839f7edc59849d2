const reference = document.getElementById("reference");
SwaggerUIBundle({
  domNode: reference,
  url: reference.dataset.document,
  deepLinking: true,
  defaultModelExpandDepth: 2, // Deep enough to show each field's description.
  defaultModelsExpandDepth: -1, // Each route shows its own.
});
