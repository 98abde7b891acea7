//! What EKS adds to a Node, and EC2 to an instance, beyond the fields that Offramp reads. Only benchmarks ask for it.

use offramp_core::aws::Instance;
use serde_json::{Value, json};

use crate::identity::{ACCOUNT_ID, CLUSTER, REGION};

/// A kubelet lists up to 50.
const IMAGES: usize = 30;
/// The VPC CNI keeps one interface spare, and an m7i.large has ten addresses on each.
const INTERFACES: usize = 2;
const ADDRESSES_AN_INTERFACE: usize = 10;

pub fn image(number: usize) -> String {
    format!("{ACCOUNT_ID}.dkr.ecr.{REGION}.amazonaws.com/platform/service-{number}")
}

pub fn digest(number: usize) -> String {
    format!("sha256:{number:064x}")
}

/// Adds the fields that `object` lacks, and appends to its lists.
fn fill(object: &mut Value, more: Value) {
    match (object, more) {
        (Value::Object(fields), Value::Object(more)) => {
            more.into_iter().for_each(|(name, value)| fill(fields.entry(name).or_insert(Value::Null), value));
        }
        (Value::Array(items), Value::Array(more)) => items.extend(more),
        (absent @ Value::Null, more) => *absent = more,
        _ => {}
    }
}

/// The API server adds `managedFields`.
pub(crate) fn fill_node(node: &mut Value, instance: &Instance) {
    let (id, zone, name, at) =
        (&instance.id, &instance.zone, &instance.private_dns_name, instance.launched_at);
    let condition = |(kind, reason, message)| {
        json!({
            "type": kind, "status": "False", "reason": reason, "message": message,
            "lastHeartbeatTime": at, "lastTransitionTime": at,
        })
    };
    let conditions = [
        ("MemoryPressure", "KubeletHasSufficientMemory", "kubelet has sufficient memory available"),
        ("DiskPressure", "KubeletHasNoDiskPressure", "kubelet has no disk pressure"),
        ("PIDPressure", "KubeletHasSufficientPID", "kubelet has sufficient PID available"),
    ];
    let pulled = |number| {
        let names = [format!("{}@{}", image(number), digest(number)), format!("{}:v1.42.0", image(number))];
        json!({"names": names, "sizeBytes": 123_456_789})
    };
    let room = json!({"ephemeral-storage": "104779756Ki", "hugepages-1Gi": "0", "hugepages-2Mi": "0"});
    let more = json!({
        "metadata": {
            "labels": {
                "beta.kubernetes.io/arch": "amd64",
                "beta.kubernetes.io/instance-type": "m7i.large",
                "beta.kubernetes.io/os": "linux",
                "failure-domain.beta.kubernetes.io/region": REGION,
                "failure-domain.beta.kubernetes.io/zone": zone,
                "k8s.io/cloud-provider-aws": format!("{:032x}", 1),
                "kubernetes.io/arch": "amd64",
                "node.kubernetes.io/lifecycle": "spot",
                "topology.ebs.csi.aws.com/zone": zone,
                "topology.k8s.aws/zone-id": "euw1-az1",
                "topology.kubernetes.io/region": REGION,
                "example.com/team": "platform",
                "example.com/tier": "general-purpose",
            },
            "annotations": {
                "alpha.kubernetes.io/provided-node-ip": "10.0.100.100",
                "csi.volume.kubernetes.io/nodeid": json!({"ebs.csi.aws.com": id, "efs.csi.aws.com": id}).to_string(),
                "node.alpha.kubernetes.io/ttl": "0",
                "volumes.kubernetes.io/controller-managed-attach-detach": "true",
            },
        },
        "status": {
            "capacity": room,
            "allocatable": room,
            "conditions": conditions.map(condition),
            "addresses": [
                {"type": "InternalIP", "address": "10.0.100.100"},
                {"type": "InternalDNS", "address": name},
                {"type": "Hostname", "address": name},
            ],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
            "nodeInfo": {
                "machineID": format!("{:032x}", 1),
                "systemUUID": "ec200000-0000-0000-0000-000000000001",
                "kernelVersion": "6.12.40-64.114.amzn2023.x86_64",
                "osImage": "Amazon Linux 2023.8.20250915",
                "containerRuntimeVersion": "containerd://2.1.4",
                "operatingSystem": "linux",
                "architecture": "amd64",
            },
            "images": Value::from_iter((0..IMAGES).map(pulled)),
        },
    });
    fill(node, more);
}

/// `described` is an item of DescribeInstances.
pub(crate) fn fill_instance(described: &mut Value, instance: &Instance) {
    let (at, subnet, vpc) = (instance.launched_at, "subnet-0123456789abcdef0", "vpc-0123456789abcdef0");
    let groups = json!([
        {"groupId": "sg-0123456789abcdef0", "groupName": format!("eks-cluster-sg-{CLUSTER}-1234567890")},
        {"groupId": "sg-0123456789abcdef1", "groupName": format!("{CLUSTER}-node-20260101000000000000000001")},
    ]);
    let address = |number| {
        json!({
            "privateIpAddress": format!("10.0.100.1{number:02}"),
            "privateDnsName": format!("ip-10-0-100-1{number:02}.{REGION}.compute.internal"),
            "primary": number == 0,
        })
    };
    let interface = |index| {
        json!({
            "networkInterfaceId": "eni-0123456789abcdef0", "subnetId": subnet, "vpcId": vpc,
            "description": format!("aws-K8S-{}", instance.id), "ownerId": ACCOUNT_ID, "status": "in-use",
            "macAddress": "02:00:00:00:00:01", "privateIpAddress": "10.0.100.100",
            "privateDnsName": instance.private_dns_name, "sourceDestCheck": true, "groupSet": groups,
            "attachment": {
                "attachmentId": "eni-attach-0123456789abcdef0", "deviceIndex": index, "status": "attached",
                "attachTime": at, "deleteOnTermination": true, "networkCardIndex": 0,
            },
            "privateIpAddressesSet": Value::from_iter((0..ADDRESSES_AN_INTERFACE).map(address)),
            "ipv6AddressesSet": [], "interfaceType": "interface", "operator": {"managed": false},
        })
    };
    let tags = [
        ("Name", "general-purpose-worker"),
        ("aws:ec2:fleet-id", "fleet-00000000-0000-0000-0000-000000000001"),
        ("k8s.io/cluster-autoscaler/enabled", "true"),
        ("k8s.io/cluster-autoscaler/node-template/label/example.com/tier", "general-purpose"),
        ("cost-center", "platform-engineering"),
        ("environment", "production"),
        ("managed-by", "terraform"),
    ];
    let more = json!({
        "instanceState": {"code": 16}, "dnsName": "", "reason": "", "amiLaunchIndex": 0, "productCodes": [],
        "placement": {"groupName": "", "tenancy": "default", "availabilityZoneId": "euw1-az1"},
        "monitoring": {"state": "enabled"}, "subnetId": subnet, "vpcId": vpc, "privateIpAddress": "10.0.100.100",
        "sourceDestCheck": true, "groupSet": groups, "architecture": "x86_64", "rootDeviceType": "ebs",
        "rootDeviceName": "/dev/xvda",
        "blockDeviceMapping": [{"deviceName": "/dev/xvda", "ebs": {
            "volumeId": "vol-0123456789abcdef0", "status": "attached", "attachTime": at, "deleteOnTermination": true,
        }}],
        "virtualizationType": "hvm", "clientToken": "fleet-00000000-0000-0000-0000-000000000001-0",
        "tagSet": tags.map(|(key, value)| json!({"key": key, "value": value})), "hypervisor": "xen",
        "networkInterfaceSet": Value::from_iter((0..INTERFACES).map(interface)),
        "iamInstanceProfile": {
            "arn": format!("arn:aws:iam::{ACCOUNT_ID}:instance-profile/{CLUSTER}-node-20260101000000000000000001"),
            "id": "AIPAEXAMPLEEXAMPLE001",
        },
        "ebsOptimized": false, "enaSupport": true, "cpuOptions": {"coreCount": 1, "threadsPerCore": 2},
        "capacityReservationSpecification": {"capacityReservationPreference": "open"},
        "hibernationOptions": {"configured": false}, "enclaveOptions": {"enabled": false},
        "metadataOptions": {
            "state": "applied", "httpTokens": "required", "httpPutResponseHopLimit": 2, "httpEndpoint": "enabled",
            "httpProtocolIpv6": "disabled",
        },
        "maintenanceOptions": {"autoRecovery": "default", "rebootMigration": "default"},
        "bootMode": "uefi-preferred", "currentInstanceBootMode": "uefi", "platformDetails": "Linux/UNIX",
        "usageOperation": "RunInstances", "usageOperationUpdateTime": at,
        "privateDnsNameOptions": {
            "hostnameType": "ip-name", "enableResourceNameDnsARecord": false, "enableResourceNameDnsAAAARecord": false,
        },
        "networkPerformanceOptions": {"bandwidthWeighting": "default"},
    });
    fill(described, more);
}
