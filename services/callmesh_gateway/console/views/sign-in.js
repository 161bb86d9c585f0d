import { session } from "../core/api.js";
import { h } from "../core/dom.js";
import { field, problem } from "../parts/basics.js";

export function signIn() {
  function onsubmit(event) {
    event.preventDefault();
    sessionStorage.setItem("token", event.target.elements.token.value.trim());
    session.needsToken = false;
  }
  const token = h("input", {
    name: "token",
    type: "password",
    required: true,
    autocomplete: "off",
    pattern: "\\s*[!-~]+\\s*",
    onmount: (box) => box.focus(),
  });
  return [
    h("h1", "Sign in"),
    h(
      "form.card",
      { onsubmit },
      field("Token", token, "Whoever runs this gateway has given it a list of tokens."),
      sessionStorage.getItem("token") && problem("That token was not accepted."),
      h("div", h("button.primary", "Sign in")),
    ),
  ];
}

/** The drafts and the actions go too, since they hold customers' text. */
export function signOut() {
  sessionStorage.clear();
  location.reload();
}
