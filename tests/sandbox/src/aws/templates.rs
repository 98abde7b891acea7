//! EC2's launch templates.

use std::collections::BTreeSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use offramp_core::aws::LaunchTemplate;
use offramp_sim::account::{AccountState, FIRST_IMAGE, LaunchData};
use serde_json::{Value, json};

use super::wire::{Answer, Form, Refusal};

/// The user data of a version that was given none: nodeadm's, as on Amazon Linux 2023.
const USER_DATA: &str = "\
MIME-Version: 1.0
Content-Type: multipart/mixed; boundary=\"//\"

--//
Content-Type: application/node.eks.aws

apiVersion: node.eks.aws/v1alpha1
kind: NodeConfig
spec:
  cluster:
    name: sandbox

--//--
";

pub fn describe(state: &AccountState, form: &Form) -> Answer {
    let mut found = Vec::from_iter(state.templates.values());
    for (filter, names) in form.filters("Filter", "Value")? {
        if filter != "launch-template-name" {
            return Err(Refusal::new("InvalidParameterValue", format!("The filter '{filter}' is invalid")));
        }
        found.retain(|template| names.contains(&template.name));
    }
    let (id, name) = (form.get("LaunchTemplateId.1"), form.get("LaunchTemplateName.1"));
    if id.or(name).is_some() {
        found.retain(|template| Some(&*template.id) == id || Some(&*template.name) == name);
        let code = match id {
            Some(_) => "InvalidLaunchTemplateId.NotFound",
            None => "InvalidLaunchTemplateName.NotFoundException",
        };
        found.first().ok_or_else(|| Refusal::new(code, "The specified launch template does not exist"))?;
    }
    let (page, next) = form.page(found.into_iter(), "MaxResults", 200, 200)?;
    let templates = page.iter().map(|template| {
        json!({
            "launchTemplateId": template.id,
            "launchTemplateName": template.name,
            "defaultVersionNumber": template.default_version,
            "latestVersionNumber": template.latest_version,
        })
    });
    Ok(Value::from_iter([("launchTemplates", templates.collect()), ("nextToken", json!(next))]))
}

/// Without a template's id, it lists the named versions of every template in the region.
pub fn describe_versions(state: &AccountState, form: &Form) -> Answer {
    let (id, versions) = (form.get("LaunchTemplateId"), form.list("LaunchTemplateVersion", 200)?);
    if id.is_none() && (versions.is_empty() || versions.iter().any(|version| !version.starts_with('$'))) {
        return Err(Refusal::invalid("Without a launch template, the versions must be $Latest or $Default"));
    }
    let templates = state.templates.values().filter(|template| id.is_none_or(|id| template.id == id));
    let found = templates.flat_map(|template| {
        let numbers: BTreeSet<_> =
            versions.iter().filter_map(|version| template.number_of(version)).collect();
        numbers.into_iter().map(move |number| (template, number))
    });
    let (page, next) = form.page(found, "MaxResults", 200, 200)?;
    let describe = |(template, number): (&LaunchTemplate, u64)| {
        let parameter = format!("resolve:ssm:{}", template.parameters.get(&number).unwrap_or(&template.id));
        let written = state.launch_data.get(&(template.id.clone(), number)).cloned().unwrap_or_default();
        let image = match template.parameter_images.get(&number) {
            None => written.image.as_deref().unwrap_or(FIRST_IMAGE),
            Some(_) if form.get("ResolveAlias") != Some("true") => &parameter,
            Some(image) => image.as_ref().map_err(|why| Refusal::new("SsmAccessDenied", why.as_str()))?,
        };
        let data = json!({
            "imageId": image,
            "instanceType": "m7i.large",
            "iamInstanceProfile": {"name": "nodes"},
            "securityGroupIdSet": ["sg-0123456789abcdef0"],
            "userData": BASE64_STANDARD.encode(written.user_data.as_deref().unwrap_or(USER_DATA)),
        });
        Ok(json!({"launchTemplateId": template.id, "versionNumber": number, "launchTemplateData": data}))
    };
    let described = page.into_iter().map(describe).collect::<Result<Value, Refusal>>()?;
    Ok(Value::from_iter([("launchTemplateVersionSet", described), ("nextToken", json!(next))]))
}

pub fn create(state: &mut AccountState, form: &Form) -> Answer {
    let name = form.need("LaunchTemplateName")?;
    if state.templates.values().any(|template| template.name == name) {
        return Err(Refusal::new("InvalidLaunchTemplateName.AlreadyExistsException", "The name is in use"));
    }
    // No node could join without these.
    form.need("LaunchTemplateData.IamInstanceProfile.Name")?;
    form.need("LaunchTemplateData.SecurityGroupId.1")?;
    let user_data = BASE64_STANDARD.decode(form.need("LaunchTemplateData.UserData")?);
    let user_data =
        user_data.map_err(|_| Refusal::new("InvalidUserData.Malformed", "It is not in base64"))?;
    let data = LaunchData {
        image: Some(form.need("LaunchTemplateData.ImageId")?.into()),
        user_data: Some(String::from_utf8_lossy(&user_data).into()),
    };
    let id = format!("lt-{:017x}", fastrand::u64(..));
    let template = LaunchTemplate {
        id: id.clone(),
        name: name.into(),
        default_version: 1,
        latest_version: 1,
        ..LaunchTemplate::default()
    };
    state.templates.insert(id.clone(), template);
    state.launch_data.insert((id.clone(), 1), data);
    Ok(json!({"launchTemplate": {"launchTemplateId": id, "launchTemplateName": name}}))
}

pub fn delete(state: &mut AccountState, form: &Form) -> Answer {
    let id = form.need("LaunchTemplateId")?;
    let missing = || Refusal::new("InvalidLaunchTemplateId.NotFound", "The launch template does not exist");
    state.templates.remove(id).ok_or_else(missing)?;
    state.launch_data.retain(|(of, _), _| of != id);
    Ok(json!({}))
}
