# Teaches Argo CD the health of a Roll:
#   kubectl -n argocd patch configmap argocd-cm --patch-file argocd-health.yaml
data:
  resource.customizations.health.offramp.internal_Roll: |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return { status = "Progressing", message = "waiting for the next sweep" }
    end
    for _, condition in ipairs(status.conditions or {}) do
      if condition.status == "True" and condition.type == "Ready" then
        return { status = "Healthy", message = status.message }
      elseif condition.status == "True" and condition.type == "Stalled" then
        return { status = "Degraded", message = status.message }
      end
    end
    if status.phase == "Paused" or status.phase == "AwaitingApproval" then
      return { status = "Suspended", message = status.message }
    end
    return { status = "Progressing", message = status.message }
