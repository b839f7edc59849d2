// Conveniences for the forms, which also work without them.

function on(type, selector, handle) {
  document.addEventListener(type, (event) => {
    const element = event.target.closest(selector);
    if (element) handle(element);
  });
}

on("submit", "form", (form) => form.classList.add("sending"));
addEventListener("pageshow", () => document.querySelector(".sending")?.classList.remove("sending"));

on("click", "[data-insert]", (chip) => {
  const field = document.getElementById(chip.dataset.insert);
  field.setRangeText(chip.textContent, field.selectionStart, field.selectionEnd, "end");
  field.focus();
});

on("input", "[data-checks]", (field) => {
  document.getElementById(field.dataset.checks).checked = true;
});

on("click", "[data-copy]", async (button) => {
  const source = document.getElementById(button.dataset.copy);
  getSelection().selectAllChildren(source);
  if (!navigator.clipboard) return; // Without HTTPS, the text is only selected.
  await navigator.clipboard.writeText(source.textContent);
  button.lastElementChild.textContent = "Copied";
});
