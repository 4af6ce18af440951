// Follows the daemon's status and draws it.

import { follow, hasToken, setToken } from "./api.js";
import { h, update } from "./dom.js";
import { gpusView } from "./gpus.js";
import { dropUnused, onChange } from "./state.js";
import { modelsView } from "./models.js";
import { badge } from "./parts.js";
import { verdictOf, verdictView } from "./verdict.js";

const NAME = document.title;
const LINKS = {
  connecting: ["plain", "Connecting"],
  live: ["good", "Live"],
  stale: ["warning", "Stale"],
  lost: ["bad", "Disconnected"],
  locked: ["plain", "Locked"],
};

const byId = (id) => document.getElementById(id);
let state = { link: "connecting", status: null };

function forgetToken() {
  setToken(null);
  location.reload();
}

function draw() {
  if (document.hidden) return;
  const { link, status } = state;
  update(
    byId("badges"),
    status?.simulated && badge("simulated", "Simulated host", "No real GPU is behind these figures."),
    badge(...LINKS[link]),
  );
  byId("view").dataset.link = link;
  update(
    byId("view"),
    link !== "locked" && verdictView(state),
    status && [
      gpusView(status),
      modelsView(status),
      h(
        "footer.bottom",
        h("span", `llama-swap-sidecar ${status.version}`),
        hasToken() && h("button.link", { onClick: forgetToken }, "Forget the token"),
      ),
    ],
  );
  dropUnused();
}

function show(next) {
  state = next;
  document.title = state.link === "locked" ? NAME : `${verdictOf(state)[1]} · ${NAME}`;
  draw();
}

function askForToken() {
  const form = byId("unlock");
  byId("refusal").textContent = hasToken() ? "The daemon did not accept that token." : "";
  setToken(null);
  form.hidden = false;
  byId("token").focus();
  return new Promise((given) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      setToken(byId("token").value.trim(), byId("remember").checked);
      byId("token").value = "";
      form.hidden = true;
      given();
    };
  });
}

onChange(draw);
document.addEventListener("visibilitychange", draw);
for (;;) {
  show({ link: "connecting", status: null });
  await follow(
    (status) => show({ link: status.stale ? "stale" : "live", status }),
    (problem) => show({ link: "lost", problem, status: state.status }),
  );
  show({ link: "locked", status: null });
  await askForToken();
}
