package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"

	"github.com/awslabs/operatorpkg/status"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/controller-runtime/pkg/client"
	karpv1 "sigs.k8s.io/karpenter/pkg/apis/v1"
	"sigs.k8s.io/karpenter/pkg/cloudprovider"
	"sigs.k8s.io/karpenter/pkg/scheduling"
	"sigs.k8s.io/karpenter/pkg/utils/resources"
)

const (
	instanceType = "m7i.large"
	claimTag     = "karpenter.sh/nodeclaim"
)

// provider launches the sandbox's one instance type, on demand, in any of its three zones.
type provider struct {
	kube    client.Client
	ec2     ec2
	cluster string
}

// capacity is what the sandbox's kubelets report.
func capacity() corev1.ResourceList {
	return corev1.ResourceList{
		corev1.ResourceCPU:    resource.MustParse("64"),
		corev1.ResourceMemory: resource.MustParse("256Gi"),
		corev1.ResourcePods:   resource.MustParse("250"),
	}
}

func (p *provider) zones() []string {
	return []string{p.ec2.region + "a", p.ec2.region + "b", p.ec2.region + "c"}
}

func labelsIn(zone string) map[string]string {
	return map[string]string{
		corev1.LabelTopologyZone:       zone,
		corev1.LabelInstanceTypeStable: instanceType,
		corev1.LabelArchStable:         karpv1.ArchitectureAmd64,
		corev1.LabelOSStable:           string(corev1.Linux),
		karpv1.CapacityTypeLabelKey:    karpv1.CapacityTypeOnDemand,
	}
}

func (i instance) claim() *karpv1.NodeClaim {
	claim := &karpv1.NodeClaim{Status: karpv1.NodeClaimStatus{
		ProviderID:  fmt.Sprintf("aws:///%s/%s", i.Zone, i.ID),
		ImageID:     i.Image,
		Capacity:    capacity(),
		Allocatable: capacity(),
	}}
	claim.Labels = labelsIn(i.Zone)
	return claim
}

func (p *provider) classOf(ctx context.Context, claim *karpv1.NodeClaim) (*EC2NodeClass, error) {
	class := &EC2NodeClass{}
	return class, p.kube.Get(ctx, client.ObjectKey{Name: claim.Spec.NodeClassRef.Name}, class)
}

func (p *provider) Create(ctx context.Context, claim *karpv1.NodeClaim) (*karpv1.NodeClaim, error) {
	class, err := p.classOf(ctx, claim)
	if err != nil {
		return nil, err
	}
	if len(class.Status.AMIs) == 0 {
		return nil, cloudprovider.NewNodeClassNotReadyError(errors.New("the node class selects no AMI"))
	}
	wanted, zones := scheduling.NewNodeSelectorRequirementsWithMinValues(claim.Spec.Requirements...), p.zones()
	chosen := slices.IndexFunc(zones, func(zone string) bool {
		return wanted.Intersects(scheduling.NewLabelRequirements(labelsIn(zone))) == nil
	})
	if chosen < 0 || !resources.Fits(claim.Spec.Resources.Requests, capacity()) {
		return nil, cloudprovider.NewInsufficientCapacityError(errors.New("no offering meets the claim"))
	}
	tags := map[string]string{
		"kubernetes.io/cluster/" + p.cluster: "owned",
		"eks:eks-cluster-name":               p.cluster,
		"karpenter.k8s.aws/ec2nodeclass":     class.Name,
		karpv1.NodePoolLabelKey:              claim.Labels[karpv1.NodePoolLabelKey],
		claimTag:                             claim.Name,
	}
	maps.Copy(tags, class.Spec.Tags)
	launched, err := p.ec2.run(ctx, class.Status.AMIs[0].ID, zones[chosen], tags)
	if err != nil {
		return nil, err
	}
	return launched.claim(), nil
}

// Delete is called again until it says that the instance has gone.
func (p *provider) Delete(ctx context.Context, claim *karpv1.NodeClaim) error {
	if _, err := p.Get(ctx, claim.Status.ProviderID); err != nil {
		return err
	}
	return p.ec2.terminate(ctx, path.Base(claim.Status.ProviderID))
}

func (p *provider) Get(ctx context.Context, providerID string) (*karpv1.NodeClaim, error) {
	found, err := p.ec2.describe(ctx, "instance-id", path.Base(providerID))
	if err != nil {
		return nil, err
	}
	if len(found) == 0 {
		return nil, cloudprovider.NewNodeClaimNotFoundError(fmt.Errorf("%s is terminated", providerID))
	}
	return found[0].claim(), nil
}

func (p *provider) List(ctx context.Context) ([]*karpv1.NodeClaim, error) {
	found, err := p.ec2.describe(ctx, "tag-key", claimTag)
	var claims []*karpv1.NodeClaim
	for _, it := range found {
		claims = append(claims, it.claim())
	}
	return claims, err
}

func (p *provider) GetInstanceTypes(context.Context, *karpv1.NodePool) ([]*cloudprovider.InstanceType, error) {
	only := &cloudprovider.InstanceType{
		Name:         instanceType,
		Requirements: scheduling.NewLabelRequirements(labelsIn(p.zones()[0])),
		Capacity:     capacity(),
		Overhead:     &cloudprovider.InstanceTypeOverhead{},
	}
	only.Requirements[corev1.LabelTopologyZone] = scheduling.NewRequirement(corev1.LabelTopologyZone, corev1.NodeSelectorOpIn, p.zones()...)
	for _, zone := range p.zones() {
		place := map[string]string{corev1.LabelTopologyZone: zone, karpv1.CapacityTypeLabelKey: karpv1.CapacityTypeOnDemand}
		only.Offerings = append(only.Offerings, &cloudprovider.Offering{Requirements: scheduling.NewLabelRequirements(place), Price: 1, Available: true})
	}
	return []*cloudprovider.InstanceType{only}, nil
}

func (p *provider) IsDrifted(ctx context.Context, claim *karpv1.NodeClaim) (cloudprovider.DriftReason, error) {
	class, err := p.classOf(ctx, claim)
	if err != nil || slices.Contains(class.Status.AMIs, ami{claim.Status.ImageID}) {
		return "", err
	}
	return "AMIDrift", nil
}

func (p *provider) RepairPolicies() []cloudprovider.RepairPolicy { return nil }

func (p *provider) Name() string { return "sandbox" }

func (p *provider) GetSupportedNodeClasses() []status.Object { return []status.Object{&EC2NodeClass{}} }
