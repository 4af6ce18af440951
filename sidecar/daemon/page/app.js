// Follows the daemon's status and draws it.

import { follow, hasToken, setToken, tokenProblem } from "./api.js";
import { h, update } from "./dom.js";
import { gpusView } from "./gpus.js";
import { modelsView } from "./models.js";
import { badge } from "./parts.js";
import { sharingView } from "./sharing.js";
import { afterDrawing, onChange } from "./state.js";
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
    status?.simulated && badge("simulated", "Simulated host"),
    badge(...LINKS[link]),
  );
  byId("view").dataset.link = link;
  update(
    byId("view"),
    link !== "locked" && verdictView(state),
    status && [gpusView(status), sharingView(status), modelsView(status)],
    link !== "locked" &&
      h(
        "footer.bottom",
        status && h("span", `llama-swap-sidecar ${status.version}`),
        status?.simulated && h("span", "No real GPU is behind these figures."),
        hasToken() && h("button.link", { onClick: forgetToken }, "Forget the token"),
      ),
  );
  afterDrawing();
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
      const text = byId("token").value.trim();
      const problem = tokenProblem(text);
      byId("token").value = "";
      byId("refusal").textContent = problem;
      if (problem) return byId("token").focus();
      setToken(text, byId("remember").checked);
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
